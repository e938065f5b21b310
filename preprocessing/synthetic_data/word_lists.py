"""The words from which the shop's IDs and reviews are built. Editing them changes the output for every seed."""

FIRST_NAMES = (
    "maya omar lena ravi ines kofi yuki noah sara ivan amara hugo mei tariq elsa diego nia felix priya jonas "
    "zara emil aiko luca hana mateo freya idris clara arjun leila oscar sofia kenji alma pavel ruth samir tessa wei"
)
SURNAMES = (
    "okafor silva tanaka novak haddad berg patel moreau kim rossi mensah larsen garcia chen weber ali costa nguyen "
    "murphy sato kowalski diaz singh dubois ivanov adeyemi jensen lopez park meyer khan santos olsen wong fischer "
    "reyes banda horvat levy quinn"
)
MATERIALS = "copper oak steel bamboo brass walnut enamel pewter maple iron cedar bronze birch tin teak silver"
STYLES = "rustic nordic industrial coastal baroque minimalist retro bohemian alpine deco"
BRAND_PREFIXES = "alder bright cinder dun elm fern glen hollow juniper kestrel lark moss"
BRAND_SUFFIXES = "works forge studio supply guild mill"
TOWNS = "porto kyoto bergen oaxaca tallinn fez cork hobart"
# The product types and the review words of each category.
CATEGORIES = {
    "kitchen": ("teapot ladle whisk colander grater tray", "simmer recipe flavour dough sauce roast pour supper"),
    "garden": ("trowel planter rake trellis dibber birdbath", "soil seedling bloom compost weed prune roots hedge"),
    "office": ("pen ruler stapler inkwell easel bookend", "desk paper notes letter draft margin filing deadline"),
    "music": ("flute drum kazoo banjo chime metronome", "tone chord melody rhythm tuning rehearsal pitch tempo"),
    "camping": ("lantern flask compass stove hatchet cot", "trail tent campfire hike summit forest dusk backpack"),
    "bath": ("comb razor mirror basin brush soapdish", "lather steam towel rinse shave soak fragrance shower"),
    "workshop": ("mallet chisel clamp vise awl toolbox", "sawdust joint grain sanding bench carve plank glue"),
    "games": ("chessboard dice yoyo puzzle dominoes top", "players rules turn strategy winner round bluff score"),
    "cycling": ("bell pump basket pedal fender rack", "ride saddle gears commute tyre uphill brakes helmet"),
    "furniture": ("stool shelf table chair cabinet lamp", "room corner assembly cushion hallway drawer legs sofa"),
}
RATING_WORDS = "awful disappointing decent good wonderful"  # For the ratings 1 to 5.
