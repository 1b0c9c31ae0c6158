description: SQuAD 1.1 → CMRC
extends: 8_four_stages.yaml
stages: [{name: squad}, {name: cmrc}]
published: {raw: [65.08, 85.34]}
