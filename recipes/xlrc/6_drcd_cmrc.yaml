description: DRCD → CMRC
extends: ../xlrc_chain_4.yaml
stages: [{name: drcd}, {name: cmrc}]
published: {raw: [65.92, 85.56]}
