area: How large is the floor area?
rent: How much is the monthly rent?
deposit: How much is the deposit?
