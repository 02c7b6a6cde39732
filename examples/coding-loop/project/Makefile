install:
	python3 -m venv --without-pip .venv
	cd .venv/lib/python3*/site-packages && echo "$(CURDIR)" >shop.pth

test:
	.venv/bin/python -B -m unittest
