"""Put the stages together into what each command returns."""
