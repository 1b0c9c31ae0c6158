description: DRCD in Chinese only → CMRC
extends: ../xlrc_chain_4.yaml
stages: [{name: drcd, train_translations: none, validation_translations: none}, {name: cmrc}]
published: {raw: [65.46, 85.24]}
