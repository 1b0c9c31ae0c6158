description: XLRC on CMRC at length 128
extends: 8_four_stages.yaml
stages: [{name: cmrc, max_seq_length: 128}]
published: {raw: [62.13, 82.55]}
