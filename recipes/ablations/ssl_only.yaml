description: ESPReader on CMRC dev with SSL but no FCL
extends: ../esp/cmrc_macbert_esp.yaml
settings: {esp_fcl: false}
published: {linear: [70.9, 88.1]}
