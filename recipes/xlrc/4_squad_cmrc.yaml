description: SQuAD 1.1 → CMRC
extends: ../xlrc_chain_4.yaml
stages: [{name: squad}, {name: cmrc}]
published: {raw: [65.08, 85.34]}
