description: The baseline on CMRC at length 128
extends: 8_four_stages.yaml
stages: [{name: cmrc, head: span, max_seq_length: 128, train_translations: none, validation_translations: none}]
published: {raw: [60.36, 80.74]}
