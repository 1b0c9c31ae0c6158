description: DRCD in Chinese only → CMRC
extends: 8_four_stages.yaml
stages: [{name: drcd, train_translations: none, validation_translations: none}, {name: cmrc}]
published: {raw: [65.46, 85.24]}
