tenant: Who is the tenant?
rent: How much is the monthly rent?
deposit: How much is the deposit?
