description: DRCD → CMRC
extends: 8_four_stages.yaml
stages: [{name: drcd}, {name: cmrc}]
published: {raw: [65.92, 85.56]}
