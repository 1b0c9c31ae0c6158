description: SQuAD 1.1 → DRCD → CMRC
extends: ../xlrc_chain_4.yaml
stages: [{name: squad}, {name: drcd}, {name: cmrc}]
published: {raw: [67.32, 86.47]}
