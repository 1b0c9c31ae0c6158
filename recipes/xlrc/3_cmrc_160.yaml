description: XLRC on CMRC at length 160
extends: 8_four_stages.yaml
stages: [{name: cmrc}]
published: {raw: [63.78, 84.37]}
