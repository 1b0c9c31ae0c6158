description: ESPReader on CMRC dev with the sentence loss alone
extends: ../esp/cmrc_macbert_esp.yaml
settings: {esp_ssl: false, esp_fcl: false}
published: {linear: [70.5, 88.3]}
