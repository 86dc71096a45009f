# ruff: noqa: RUF001
"""Three sentences in each of some languages, with the code page in which Windows saves them."""

SENTENCES = [
    ("cp1252", "Très déçu, l’écran coûte 30 €|La livraison a été rapide et soignée|Je ne le rachèterai sûrement pas"),
    ("cp1252", "Die Größe paßt – sehr schön|Leider kam das Gerät beschädigt an|Für den Preis völlig in Ordnung"),
    ("cp1252", "¿En qué año salió este modelo?|El envío llegó con dos días de retraso|La batería dura poquísimo"),
    ("cp1250", "Przesyłka dotarła szybko i była dobrze zapakowana|Jakość dźwięku mnie rozczarowała|Mogę polecić"),
    ("cp1250", "Zboží přišlo včas a v pořádku|Baterie bohužel vydrží jen několik hodin|Určitě doporučuji všem"),
    ("cp1250", "Nagyon jó minőségű a termék|A szállítás sajnos két hétig tartott|Legközelebb is innen rendelek"),
    ("cp1251", "Товар пришёл быстро и хорошо упакован|Батарея держит всего несколько часов|Всем советую этот магазин"),
    ("cp1251", "Замовлення приїхало вчасно|Якість тканини мене розчарувала|Обов'язково куплю ще один"),
    ("cp1253", "Το προϊόν έφτασε γρήγορα|Άριστη ποιότητα για την τιμή του|Η μπαταρία κρατάει μόνο λίγες ώρες"),
    ("cp1254", "Çok güzel bir ürün, beğendim|Kargo iki gün geç geldi ve kutu açılmıştı|Şarjı çok çabuk bitiyor"),
    ("cp932", "この商品はとても使いやすいです|配送が遅くて残念でした|電池が数時間しか持ちません"),
    ("cp949", "이 제품은 정말 좋습니다|배송이 너무 늦어서 실망했어요|배터리가 몇 시간밖에 가지 않습니다"),
    ("gbk", "这个手机的质量非常好，我很喜欢|物流太慢了，不满意|电池只能用几个小时"),
    ("cp950", "這個手機的品質非常好，我很喜歡|物流太慢了，不滿意|電池只能用幾個小時"),
]
