"""Header aliases of each column role, in order of preference. `a+b` is a composite key of two columns."""

import re
import unicodedata

_LOCAL_TIME = (
    "date+time 日期+时间 timestamp time datetime ts stime recordtime eventtime starttime timeinterval unixtime epoch "
    "eventtimestamp calldatetime calltime 时间 时间戳 记录时间 发生时间 开始时间 信令时间 日期时间 date 日期"
)
_UTC_TIME = "dateutc+timeutc utcdate+utctime date+timeutc date+utctime " + " ".join(
    f"{name}{zone} {zone}{name}" for name in ("timestamp", "time", "datetime", "eventtime") for zone in ("utc", "gmt")
)
_TIME = _LOCAL_TIME.replace(" date ", f" {_UTC_TIME} date ")
_LON = "lon lng longitude long towerlon celllon 经度 基站经度 x easting"
_LAT = "lat latitude towerlat celllat 纬度 基站纬度 y northing"
_AREAS = ("lac", "lacid", "tac", "area", "位置区", "位置区码", "位置区编码")
_CELL_IDENTITIES = ("ci", "cid", "eci", "cellid", "cell", "小区", "小区号", "小区编号", "小区标识")
AREA_AND_CELL = " ".join(f"{area}+{cell}" for area in _AREAS for cell in _CELL_IDENTITIES)
OPERATOR = "mcc+mnc mcc+net"
_TOWER = (
    f"towerid tower {AREA_AND_CELL} cellid cell cgi ecgi laci lacci eci ci cid locationid antennaid "
    "小区编号 小区标识 小区号 小区id"
)
_SITE = "siteid site stationid bsid basestation loc 基站编号 基站id 基站号 基站标识 基站编码 基站"
SUBSCRIBER = (
    "userid user uid imsi msisdn subscriberid subscriber callerid deviceid device imei personid "
    "用户标识 用户id 用户编号 用户号码 手机号 手机号码 用户"
)

_CALLER = ("caller", "calling", "sender", "originating", "outgoing", "a", "主叫")
_RECIPIENT = ("recipient", "callee", "called", "receiver", "terminating", "incoming", "b", "被叫")


def _list_party_ids(parties: tuple[str, ...]) -> str:
    nouns = ("id", "number", "msisdn", "imsi", "party", "user", "userid", "号码")
    return " ".join([*(party + noun for party in parties for noun in nouns), *parties[:3]])


def _list_party_towers(parties: tuple[str, ...]) -> str:
    nouns = ("antenna", "antennaid", "tower", "towerid", "cell", "cellid", "cgi", "site", "siteid", "小区", "基站")
    composites = [f"{party}lac+{party}{cell}" for party in parties for cell in ("ci", "cell", "cellid")]
    return " ".join([*composites, *(f"{party}{noun} {noun}{party}" for party in parties for noun in nouns)])


RECIPIENT_ROLES = ("recipient", "recipient_tower")  # a row with both is also a record of the call's other party
RECORDS = {
    "user": f"{SUBSCRIBER} {_list_party_ids(_CALLER)} id",
    "time": _TIME,
    "tower": f"{_TOWER} {_SITE} {_list_party_towers(_CALLER)}",
    "lon": _LON,
    "lat": _LAT,
    "event": "event eventtype eventid interaction type 事件 事件类型 信令类型 业务类型",
    "recipient": _list_party_ids(_RECIPIENT),
    "recipient_tower": _list_party_towers(_RECIPIENT),
}
VISITS = {
    "user": f"{SUBSCRIBER} id",
    "time": _TIME,
    "place": "place placeid locationid location venueid venue poiid poi blockid loc 地点",
    "lon": _LON,
    "lat": _LAT,
    "split": "split",
}
TOWERS = {
    "id": f"{_TOWER} {_SITE} id 编号",
    "lon": _LON,
    "lat": _LAT,
    "from": "validfrom from startdate activefrom validdatestart dateoffirstservice 开通日期",
    "to": "validto validuntil to until enddate activeto validdateend dateoflastservice 停用日期",
    "azimuth": "azimuth azimuthangle azimuthdeg azi bearing direction 方位角",
    "beam_width": "beamwidth horizontalbeamwidth beamwidthdeg hbw 波瓣宽度",
    "range": "rangem range maxrange radiusm radius rangekm radiuskm 覆盖半径",
    "technology": "technology tech radio rat networktype 制式 网络制式",
}
COUNTS = {
    "time": _TIME,
    "cell": "cellid cell squareid square gridid grid blockid zoneid zone 网格 网格编号 小区编号 id",
    "type": "type kind activity",
}
TRUTH = {"user": f"{SUBSCRIBER} id", "noise": "noiseshare noise"}


def split_aliases(aliases: str) -> set[str]:
    """Return every header that occurs in a role's aliases.

    Args:
        aliases: Space-separated aliases, with composite keys written as `a+b`.
    """
    return set(re.split("[ +]", aliases))


TOTAL_LABELS = {"total", "totals", "grandtotal", "subtotal", "sum", "totale", "summe", "gesamt", "合计", "总计"}
TIME_HEADERS = split_aliases(_TIME)
ALL_HEADERS = {
    word
    for roles in (RECORDS, VISITS, TOWERS, COUNTS, TRUTH)
    for names in roles.values()
    for word in split_aliases(names)
}


def normalize_header(header: str) -> str:
    """Return a header in lower case, without spaces, punctuation or a bracketed unit.

    Args:
        header: Column name as written in the file.
    """
    return re.sub(r"[(\[].*[)\]]|[\W_]", "", unicodedata.normalize("NFKC", header).casefold())
