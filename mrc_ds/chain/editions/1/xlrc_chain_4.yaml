description: "XLRC in four stages, as in the paper: SQuAD 1.1 → SQuAD 2.0 → DRCD → CMRC 2018"
extends: xlrc/8_four_stages.yaml
published: {raw: [67.82, 86.71]}
