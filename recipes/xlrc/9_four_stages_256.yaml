description: The four stages, with CMRC at batch 2 and length 256
extends: 8_four_stages.yaml
stages: [{name: squad}, {name: squad2}, {name: drcd}, {name: cmrc, batch_size: 2, max_seq_length: 256}]
published: {raw: [66.82, 86.90]}
