description: "XLRC in three stages, as in the paper: SQuAD 1.1 → DRCD → CMRC 2018"
extends: xlrc/7_three_stages.yaml
published: {raw: [67.32, 86.47]}
