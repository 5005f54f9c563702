"""Texts in 8-bit and double-byte encodings."""
# ruff: noqa: RUF001

WESTERN = [
    "£5", "5 €", "€€€", "café", "è", "don’t", "“É…”", "Übermäßig süß", "»Größe«", "”ja” på ön", "¿Qué año?",
    "informação", "hää", "Þú", "5°C ± 2", "µg/m³", "½ × ¾", "nº 5", "© 2024 – Acme™", "• item", "perché così",
    "« créée »", "«%s»", "geïnstalleerd", "Jordânia, Barém, Grã-Bretanha",
]  # fmt: skip
_POLISH = "Nie można otworzyć pliku, ponieważ ścieżka jest błędna. Proszę spróbować później, gdy połączenie wróci."
_CZECH = "Příliš žluťoučký kůň úpěl ďábelské ódy. Děkujeme za váš příspěvek, odpověď přijde během týdne."
_RUSSIAN = "Съешь же ещё этих мягких французских булок, да выпей чаю."
_JAPANESE = "次の文章を三つの文に要約してください。"
# Each text with its encoding, under the name that a notice gives it.
OTHER_CODE_PAGES = [
    (_POLISH, "cp1250"),
    (_POLISH, "iso8859-2"),
    (_CZECH, "cp1250"),
    ("Pijamalı hasta yağız şoföre çabucak güvendi. Dosya açılamadı, bağlantıyı değiştirip yeniden başlatın.", "cp1254"),
    ("Lūdzu, mēģiniet vēlreiz vēlāk, jo šī datne pašlaik nav pieejama un tās saturs ir bojāts vai dzēsts.", "cp1257"),
    (_RUSSIAN, "cp1251"),
    (_RUSSIAN, "koi8-u"),
    ("Άνοιξε το αρχείο και γράψε μια σύντομη περίληψη του κειμένου.", "cp1253"),
    ("אנא סכמו את הטקסט הבא בשלושה משפטים קצרים.", "cp1255"),
    ("يرجى تلخيص النص التالي في ثلاث جمل قصيرة.", "cp1256"),
    ("กรุณาสรุปข้อความต่อไปนี้ให้สั้นและเข้าใจง่าย", "cp874"),
    (f"①{_JAPANESE}", "cp932"),
    (_JAPANESE, "euc_jp"),
    ("请用三句话总结下面这篇文章的主要内容。", "gb18030"),
    ("請用三句話總結下面這篇文章的主要內容。", "cp950"),
    ("다음 글의 주요 내용을 세 문장으로 요약해 주세요.", "cp949"),
]
