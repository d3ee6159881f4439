# The UCI Online Retail table. forecasts.py adds its folder and `predict`.
edges:
  bought:
    file: sales.csv.gz
    src: {type: customer, column: CustomerID}
    dst: {type: product, column: StockCode}
    time: InvoiceDate
    features: {Quantity: numeric, UnitPrice: numeric}
    where: {Quantity: {above: 0}}
