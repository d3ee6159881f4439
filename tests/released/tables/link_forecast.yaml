nodes:
  customer:
    file: customers.csv
    id: id
    features:
      age: numeric
      region: category
      born: date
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
    time: day
    features:
      quantity: numeric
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
    file: stock.csv
    src:
      type: store
      column: store
    dst:
      type: product
      column: product
predict:
  edge: bought
  repeats: true
  horizon: 15d
  split:
    by: time
    valid: '2020-03-27'
    test: '2020-04-11'
