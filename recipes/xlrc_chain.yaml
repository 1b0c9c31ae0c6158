description: "XLRC in three stages, as in the paper: SQuAD 1.1 → DRCD → CMRC 2018"
extends: common/xlrc_stages.yaml
published: {raw: [67.32, 86.47]}

settings: {xlrc_form: published}
