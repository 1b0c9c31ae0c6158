description: ESPReader on CMRC dev with all its parts
extends: ../esp/cmrc_macbert_esp.yaml
published: {linear: [71.8, 88.7]}
