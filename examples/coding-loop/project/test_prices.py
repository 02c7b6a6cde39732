import unittest

from prices import discounted


class Prices(unittest.TestCase):
    def test_a_discount_is_a_share(self) -> None:
        self.assertEqual(discounted(2000, 10), 1800)
