kind: link_forecast
