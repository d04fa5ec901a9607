# Every schema fills the same three roles: an actor does something (the verb) to an item, and an event records it.
# The verb must fit both "they <verb>" and "they have <verb>".
#
# A table lists its columns in order, as `role: [column, values...]`. "weight_kg as weight" gives the noun that
# questions use; without it, the noun is the column's name.
#   key          the primary key
#   actor, item  the event's foreign keys
#   name         unique; drawn from one of the lists under `names`
#   category     text; questions never mention the last value, which the twin lacks
#   number       the lowest and highest integer; unique among actors and among items, so at least 70 apart there
#   date         ISO text
#   other        a distractor that no question mentions

# A name is a word from the first line and a word from the second.
names:
  people:
    - Amara Bruno Chloe Dmitri Elena Farid Grace Hiro Ingrid Jonas Kavya Liam Mei Nadia Omar Priya Rosa Tomas
    - Adler Baptiste Costa Dalton Eriksen Fischer Gupta Haddad Ito Jensen Kowalski Lopez Mensah Novak Okafor Park
  titles:
    - Silent Golden Distant Hidden Northern Bright Endless Wild Crimson Winter Second Quiet
    - River Horizon Garden Promise Voyage Lantern Summer Echo Harvest Compass Bridge Morning
  places:
    - Oak Maple Willow Cedar Stone Fox Raven Mill Amber Heron Birch Kings
    - Hill Point Park Grove Cross Gate Ridge Bank Corner View
  models:
    - Apex Nimbus Orion Vertex Zephyr Atlas Pulse Titan Nova Quasar Helix Summit
    - Mini Pro Max Lite Plus One Prime Ultra Classic Duo
  subjects:
    - Applied Modern Advanced Introductory Comparative Practical Theoretical Computational Experimental
    - Algebra Biology Chemistry Economics Geography Linguistics Logic Physics Psychology Statistics

train:
  library:
    verb: borrowed
    actor:
      table: members as member
      key: [member_id]
      name: [full_name as name, people]
      category: [branch, Central, Eastside, Riverside, Old Town, Hillcrest]
      number: [age, 16, 90]
    item:
      table: books as book
      key: [book_id]
      name: [title, titles]
      category: [genre, Mystery, Romance, Fantasy, Biography, Poetry]
      number: [pages as page count, 90, 900]
      other: [shelf, 1, 40]
    event:
      table: loans as loan
      key: [loan_id]
      actor: [member_id]
      item: [book_id]
      date: [loan_date]
      category: [status, returned, overdue, renewed, lost]
      number: [fee, 0, 40]

  clinic:
    verb: consulted
    actor:
      table: patients as patient
      key: [id]
      name: [name, people]
      number: [age, 1, 95]
      category: [insurer, Medway, CarePlus, Unity, Shield, Vital]
      other: [blood_type, A, B, AB, O]
    item:
      table: doctors as doctor
      key: [id]
      name: [name, people]
      category: [specialty, Cardiology, Dermatology, Neurology, Pediatrics, Oncology]
      number: [hourly_rate, 80, 400]
    event:
      table: appointments as appointment
      key: [id]
      date: [appointment_date]
      actor: [patient_id]
      item: [doctor_id]
      number: [cost, 30, 500]
      category: [visit_type, checkup, emergency, referral, screening]

  airline:
    verb: piloted
    actor:
      table: pilot
      key: [pilot_id]
      name: [pilot_name as name, people]
      category: [base, Lisbon, Oslo, Dublin, Vienna, Athens]
      number: [salary, 60000, 190000]
      date: [hire_date]
    item:
      table: plane
      key: [plane_id]
      name: [plane_name as name, titles]
      number: [seats as seat count, 50, 420]
      category: [manufacturer, Airbus, Boeing, Embraer, Bombardier, Fokker]
    event:
      table: flight
      key: [flight_id]
      item: [plane_id]
      actor: [pilot_id]
      date: [departure_date]
      number: [distance_km as distance, 200, 6000]
      category: [status, on time, delayed, diverted, early]

  farm:
    verb: worked in
    actor:
      table: pickers as picker
      key: [picker_no]
      name: [name, people]
      number: [daily_wage, 70, 180]
      category: [crew, Red, Blue, Green, Yellow, Silver]
    item:
      table: orchards as orchard
      key: [orchard_no]
      name: [name, places]
      category: [crop, apples, pears, cherries, plums, apricots]
      other: [soil, clay, loam, sand]
      number: [area, 5, 140]
    event:
      table: harvests as harvest
      key: [harvest_no]
      item: [orchard_no]
      actor: [picker_no]
      category: [grade, premium, standard, juice, reject]
      number: [weight_kg as weight, 20, 800]
      date: [harvest_date]

  football_league:
    verb: played at
    actor:
      table: players as player
      key: [id]
      name: [player_name as name, people]
      category: [club, Rovers, Wanderers, Athletic, Rangers, Albion]
      other: [shirt_number, 1, 40]
      number: [market_value, 50000, 900000]
    item:
      table: stadiums as stadium
      key: [id]
      name: [stadium_name as name, places]
      number: [capacity, 3000, 60000]
      category: [region, North, South, East, West, Midlands]
    event:
      table: appearances as appearance
      key: [id]
      actor: [player_id]
      item: [stadium_id]
      date: [match_date]
      category: [result, win, draw, loss, abandoned]
      number: [passes as pass count, 0, 90]

  music_label:
    verb: downloaded
    actor:
      table: subscriber
      key: [id]
      category: [country, Canada, Brazil, Japan, Kenya, Spain]
      name: [name, people]
      number: [credit_balance, 0, 300]
      date: [signup_date]
    item:
      table: album
      key: [id]
      name: [title, titles]
      number: [length_minutes as length, 20, 110]
      category: [genre, Jazz, Rock, Folk, Electronic, Classical]
    event:
      table: download
      key: [id]
      item: [album_id]
      actor: [subscriber_id]
      category: [file_format, MP3, FLAC, WAV, AAC]
      number: [size_mb as size, 40, 900]
      date: [download_date]

  shop:
    verb: bought
    actor:
      table: customers as customer
      key: [customer_id]
      name: [customer_name as name, people]
      category: [city, Leeds, Bristol, Glasgow, Cardiff, Belfast]
      number: [credit_limit, 500, 9000]
    item:
      table: products as product
      key: [product_id]
      name: [product_name as name, models]
      category: [category, Audio, Kitchen, Garden, Fitness, Lighting]
      number: [price, 5, 600]
      other: [stock, 0, 250]
    event:
      table: purchases as purchase
      key: [purchase_id]
      actor: [customer_id]
      item: [product_id]
      number: [quantity, 1, 24]
      date: [purchase_date]
      category: [payment_method, card, cash, voucher, transfer]

  university:
    verb: studied
    actor:
      table: student
      key: [sid]
      name: [name, people]
      category: [major, Engineering, Medicine, Law, History, Music]
      number: [credits as credit count, 0, 180]
      other: [entry_year, 2017, 2021]
    item:
      table: course
      key: [cid]
      name: [title, subjects]
      category: [campus, Main, Lakeside, Downtown, Online, Westfield]
      number: [tuition_fee, 200, 1500]
    event:
      table: exam
      key: [exam_id]
      actor: [student_id]
      item: [course_id]
      number: [score, 20, 100]
      category: [exam_type as type, written, oral, practical, resit]
      date: [exam_date]

  hotel_chain:
    verb: stayed at
    actor:
      table: guests as guest
      key: [guest_id]
      name: [guest_name as name, people]
      number: [age, 18, 92]
      category: [loyalty_tier, Bronze, Silver, Gold, Platinum, Diamond]
    item:
      table: hotels as hotel
      key: [hotel_id]
      name: [hotel_name as name, places]
      other: [stars, 2, 5]
      category: [country, France, Italy, Greece, Portugal, Croatia]
      number: [room_count, 12, 400]
    event:
      table: stays as stay
      key: [stay_id]
      date: [checkin_date as check-in date]
      item: [hotel_id]
      actor: [guest_id]
      category: [room_type, single, double, suite, family]
      number: [bill, 60, 2400]
      other: [nights, 1, 14]

  climbing_club:
    verb: climbed
    actor:
      table: climbers as climber
      key: [id]
      name: [name, people]
      category: [skill_level, novice, intermediate, advanced, expert, elite]
      number: [height_cm as height, 135, 210]
    item:
      table: peaks as peak
      key: [id]
      name: [name, places]
      number: [elevation, 900, 4800]
      category: [rock_type, granite, limestone, sandstone, basalt, slate]
    event:
      table: ascents as ascent
      key: [id]
      actor: [climber]
      item: [peak]
      date: [ascent_date]
      category: [weather_condition, sunny, cloudy, windy, snowy]
      number: [duration, 60, 720]
      other: [party_size, 1, 8]

  charity:
    verb: supported
    actor:
      table: donor
      key: [donor_id]
      name: [full_name as name, people]
      category: [occupation, teacher, nurse, engineer, lawyer, artist]
      number: [annual_income, 18000, 150000]
      other: [newsletter, "yes", "no"]
    item:
      table: campaign
      key: [campaign_id]
      category: [cause, Education, Health, Wildlife, Housing, Arts]
      name: [title, titles]
      number: [funding_goal, 5000, 90000]
      date: [launch_date]
    event:
      table: donation
      key: [donation_id]
      item: [campaign_id]
      actor: [donor_id]
      number: [amount, 5, 1000]
      category: [channel, website, phone, mail, street]
      date: [donation_date]

  factory:
    verb: repaired
    actor:
      table: mechanics as mechanic
      key: [badge_no]
      name: [name, people]
      category: [shift, morning, afternoon, night, weekend, standby]
      number: [weekly_wage, 500, 1400]
    item:
      table: machines as machine
      key: [serial_no]
      name: [name, models]
      category: [department, Assembly, Packing, Painting, Welding, Testing]
      number: [power_kw as power rating, 2, 250]
      other: [build_year, 1995, 2021]
    event:
      table: repairs as repair
      key: [repair_no]
      date: [repair_date]
      item: [machine_no]
      actor: [mechanic_no]
      category: [priority, low, normal, high, critical]
      number: [parts_cost, 10, 3000]

test:
  cinema:
    verb: watched
    actor:
      table: viewers as viewer
      key: [id]
      name: [name, people]
      number: [age, 12, 88]
      category: [district, Harbor, Midtown, Uptown, Parkside, Northgate]
    item:
      table: films as film
      key: [id]
      name: [title, titles]
      category: [language, English, French, Korean, Hindi, Swedish]
      other: [release_year, 1980, 2021]
      number: [runtime, 75, 200]
    event:
      table: tickets as ticket
      key: [id]
      item: [film_id]
      actor: [viewer_id]
      number: [price, 5, 30]
      date: [show_date]
      category: [seat_type, regular, recliner, balcony, box]

  shipping:
    verb: docked at
    actor:
      table: captain
      key: [captain_id]
      name: [captain_name as name, people]
      category: [nationality, Dutch, Greek, Filipino, Norwegian, Chilean]
      number: [monthly_salary, 4000, 14000]
      date: [licence_date]
    item:
      table: port
      key: [port_id]
      name: [port_name as name, places]
      category: [sea, Baltic, Aegean, Adriatic, Caribbean, Arabian]
      number: [berths as berth count, 2, 90]
    event:
      table: shipment
      key: [shipment_id]
      date: [arrival_date]
      actor: [captain_id]
      item: [port_id]
      category: [cargo_type, grain, timber, steel, fuel]
      number: [tonnage, 100, 9000]

  food_delivery:
    verb: delivered for
    actor:
      table: couriers as courier
      key: [courier_id]
      name: [full_name as name, people]
      number: [bonus, 0, 500]
      category: [vehicle, bicycle, scooter, car, van, motorbike]
    item:
      table: restaurants as restaurant
      key: [restaurant_id]
      category: [cuisine, Thai, Mexican, Italian, Lebanese, Ethiopian]
      name: [name, places]
      number: [review_count, 10, 2000]
      other: [stars, 1, 5]
    event:
      table: deliveries as delivery
      key: [delivery_id]
      actor: [courier_id]
      item: [restaurant_id]
      category: [time_slot, breakfast, lunch, dinner, late night]
      date: [delivery_date]
      number: [tip, 0, 20]

  observatory:
    verb: used
    actor:
      table: astronomers as astronomer
      key: [id]
      name: [name, people]
      category: [research_field, cosmology, exoplanets, galaxies, comets, pulsars]
      number: [papers as paper count, 1, 160]
    item:
      table: telescopes as telescope
      key: [id]
      name: [name, models]
      number: [aperture_cm as aperture, 20, 800]
      category: [site, Chile, Hawaii, Arizona, Namibia, Tenerife]
    event:
      table: observations as observation
      key: [id]
      item: [telescope_id]
      actor: [astronomer_id]
      date: [observation_date]
      number: [exposure_time, 10, 3600]
      category: [filter_color, red, green, blue, infrared]
      other: [frames, 1, 200]
