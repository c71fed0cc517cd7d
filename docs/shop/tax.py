def add_tax(amount):
    return amount * 1.17
