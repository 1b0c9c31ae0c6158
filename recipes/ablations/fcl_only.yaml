description: ESPReader on CMRC dev with FCL but no SSL
extends: ../esp/cmrc_macbert_esp.yaml
settings: {esp_ssl: false}
published: {linear: [71.0, 88.4]}
