description: XLRC on CMRC at length 160
extends: ../xlrc_chain_4.yaml
stages: [{name: cmrc}]
published: {raw: [63.78, 84.37]}
