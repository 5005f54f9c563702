"""Short texts in 8-bit and double-byte encodings."""
# ruff: noqa: RUF001

WESTERN = [
    "£5", "5 €", "€€€", "café", "è", "don’t", "“É…”", "Übermäßig süß", "»Größe«", "”ja” på ön", "¿Qué año?",
    "informação", "hää", "Þú", "5°C ± 2", "µg/m³", "½ × ¾", "nº 5", "© 2024 – Acme™", "• item", "perché così",
    "« créée »",
]  # fmt: skip
_BY_ENCODING = {
    "shift_jis": ["要約", "猫", "はい", "テスト", "東京都", "翻訳", "次の文章を要約してください。"],
    "euc_jp": ["要約"],
    "gbk": ["你好", "总结"],
    "big5": ["你好", "問題"],
    "euc_kr": ["네", "요약"],
    "cp1251": ["Да", "Я не он"],
    "koi8_r": ["Да"],
    "cp1253": ["Ναι"],
    "cp1255": ["כן"],
    "cp1256": ["نعم"],
    "cp874": ["ไป"],
    "cp1250": ["Zażółć", "Dvořák"],
    "cp1254": ["nasılsın"],
}
OTHER_SCRIPTS = [(text, encoding) for encoding, texts in _BY_ENCODING.items() for text in texts]
