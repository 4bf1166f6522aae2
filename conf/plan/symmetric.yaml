name: symmetric
