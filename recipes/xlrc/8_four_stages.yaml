description: SQuAD 1.1 → SQuAD 2.0 → DRCD → CMRC
extends: ../xlrc_chain_4.yaml
stages: [{name: squad}, {name: squad2}, {name: drcd}, {name: cmrc}]
published: {raw: [67.82, 86.71]}
