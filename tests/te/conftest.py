from tests.support import libraries

libraries.set_up()
