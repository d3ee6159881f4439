nodes:
  customer:
    file: customers.csv
    id: id
    features:
      age: numeric
      region: category
      born: date
    time: seen
  product:
    file: products.csv
    id: id
    embedding: true
    features:
      price: numeric
      title: text
edges:
  bought:
    file: orders.csv
    src:
      type: customer
      column: customer
    dst:
      type: product
      column: product
    features:
      quantity: numeric
    time: day
  knows:
    file: friends.csv
    src:
      type: customer
      column: a
    dst:
      type: customer
      column: b
    symmetric: true
  stocks:
    file: stock.parquet
    src:
      type: store
      column: store
    dst:
      type: product
      column: product
predict:
  edge: bought
  column: stars
  type: numeric
  split:
    by: time
