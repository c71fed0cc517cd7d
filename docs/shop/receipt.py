from till import total


def change(prices, paid):
    return paid - total(prices)
