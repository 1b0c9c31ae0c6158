description: ESPReader on CMRC dev with SSL and FCL, but no SPE
extends: ../esp/cmrc_macbert_esp.yaml
settings: {esp_spe: false}
published: {linear: [71.5, 88.7]}
