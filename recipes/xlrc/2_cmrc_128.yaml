description: XLRC on CMRC at length 128
extends: ../xlrc_chain_4.yaml
stages: [{name: cmrc, max_seq_length: 128}]
published: {raw: [62.13, 82.55]}
