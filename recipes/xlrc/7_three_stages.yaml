description: SQuAD 1.1 → DRCD → CMRC
extends: 8_four_stages.yaml
stages: [{name: squad}, {name: drcd}, {name: cmrc}]
published: {raw: [67.32, 86.47]}
