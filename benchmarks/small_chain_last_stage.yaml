description: The last stage of small_chain.yaml alone
extends: small_chain.yaml
stages: [{name: cmrc}]
