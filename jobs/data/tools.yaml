- type: function
  function:
    name: get_weather
    description: The weather forecast for a city.
    parameters:
      type: object
      properties:
        city: {type: string, description: The city's name, maxLength: 60}
        days: {type: integer, description: How many days ahead, minimum: 0, maximum: 14}
      required: [city]
- type: function
  function:
    name: convert_currency
    description: Converts an amount of money.
    parameters:
      type: object
      properties:
        amount: {type: integer, description: The amount, minimum: 0, maximum: 1000000}
        source:
          enum: [USD, EUR, GBP, JPY]
          description: The currency to convert from
        target:
          enum: [USD, EUR, GBP, JPY]
          description: The currency to convert to
      required: [amount, source, target]
- type: function
  function:
    name: set_timer
    description: Starts a timer.
    parameters:
      type: object
      properties:
        minutes: {type: integer, description: Its length in minutes, minimum: 0, maximum: 10000}
      required: [minutes]
- type: function
  function:
    name: find_book
    description: Looks up a book in the library by its title.
    parameters:
      type: object
      properties:
        title: {type: string, description: The book's title, maxLength: 60}
      required: [title]
- type: function
  function:
    name: switch_light
    description: Turns a room's light on or off.
    parameters:
      type: object
      properties:
        room: {type: string, description: 'The room, in lower case', maxLength: 60}
        'on': {type: boolean, description: True to turn it on}
      required: [room, 'on']
