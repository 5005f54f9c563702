"""A flour mill's order desk, as an environment in TRL's form."""


class Shop:
    """Holds one customer's order. The model knows the customer's number, and has to look up the order's."""

    def reset(self, customer: str, order: int, field: str, value: str, **others: object) -> None:
        self._customer, self._number = customer, int(order)
        self._order = {"status": "open", "city": "York", "sacks": "2"}
        self._wanted = self._order | {field: str(value)}

    def find_order(self, customer: str) -> dict[str, object]:
        """Look up the order number of a customer.

        Args:
            customer: The customer's number, such as C-100.
        """
        if customer != self._customer:
            raise ValueError(f"{customer} is no customer")
        return {"order_number": self._number}

    def cancel_order(self, order_number: int) -> str:
        """Cancel an order.

        Args:
            order_number: The number that find_order gave.
        """
        return self._change(order_number, "status", "cancelled")

    def change_city(self, order_number: int, city: str) -> str:
        """Deliver an order to another city.

        Args:
            order_number: The number that find_order gave.
            city: The new city.
        """
        return self._change(order_number, "city", city)

    def change_sacks(self, order_number: int, sacks: int) -> str:
        """Change how many sacks an order is for.

        Args:
            order_number: The number that find_order gave.
            sacks: The new number of sacks.
        """
        return self._change(order_number, "sacks", str(sacks))

    def get_reward(self) -> float:
        """1 if the order has the wanted change and no other."""
        return float(self._order == self._wanted)

    def _change(self, number: int, field: str, value: str) -> str:
        if number != self._number:
            raise ValueError(f"there is no order {number}. Call find_order first")
        self._order[field] = value
        return f"Order {number} now has {field}: {value}."
