"""Tell small talk, such as "ok, go ahead", from a prompt that has a subject and so is worth a search.

A prompt is small talk if it is short and made wholly of one language's listed words. One other word is enough to have
it searched. Every hook runs this, so it uses no model and no large pattern.
"""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache

_MOST_CHARS = 120
_SLASH_COMMAND = r"^/[a-z][\w:-]*(?!\S)"
# A pick from a list that the agent offered: "2", "1a", "1+3". A longer number may be that of an issue or a port.
_CHOICE = r"\+?\d[a-e]?(?:[-+&/]\d[a-e]?)*"
_SEPARATORS = str.maketrans(',;!?()"*', " " * 8)
_ASKS_THE_AGENT = (" can you ", " could you ", " would you ", " will you ", " did you ", " can u ", " please ")
_ASKS_ABOUT_HABITS = (" do we ", " do i ", " did we ", " did i ", " should we ", " should i ")

# The words and phrases of small talk, by language. Spaces separate them, and `_` joins a phrase. Leave out a word that
# could be what a prompt is about, that points to the past, or that asks who, what, where or when. A word that is
# missing costs one search. A word too many costs an answer.

# These are typed in every language. A question such as "merge?" may be a real one, so orders do not count in questions.
_SHARED_REPLIES = "ok okay k yes no thanks thx lgtm hi hello bye lol haha hm hmm "
_SHARED_ORDERS = "commit push merge pr a b c d e "

_ENGLISH_REPLIES = """
    y n yeah yea yep yup ya yah aye sure nope nah na kk okey oki okie okey_dokey okie_dokie oki_doki alright right
    correct exactly indeed absolutely definitely certainly of_course agreed agree approved approve confirmed confirm
    accept sgtm ack roger understood noted got_it gotcha i_see makes_sense make_sense fair fair_enough true please pls
    plz thank ty cheers appreciate appreciated much lot many sorry my_bad oops oh ah aha uh um huh ugh wow well hey
    there morning afternoon evening good_night goodbye see_you see_ya later welcome never_mind nevermind nvm
    no_problem no_worries good great nice cool perfect awesome excellent amazing brilliant wonderful lovely fine
    better love_it sounds looks seems works worked working good_job nice_job great_job good_work nice_work great_work
    good_idea good_catch good_point that_helps really done finished ready continue again

    you you're it it's that that's this all everything and so now yet still is are
    how_are_you how's_it_going what's_up what_do_you_think what_do_you_mean why_not
"""

_ENGLISH_ORDERS = """
    i i'm im i'll i'd me my u your we we'll us our let let's lets its thats these those them they the an both each
    anything rest other others one ones the_first the_second the_third the_last_one the_latter the_former option options
    step steps point points item items part way thing things stuff or but then also too as_well just only anyway instead
    first_of_all to for of on in with up out as if not don't dont doesn't doesnt didn't didnt isn't be do does did_you
    can could would will should shall may want need like_that like_this think very here more once one_more_time next

    go ahead going keep carry_on proceed resume start begin finish doing try retry redo repeat rerun run stop wait
    hold_on hang_on pause cancel abort skip undo revert leave_it exit quit clear
    fix apply implement make_it make_the_change make_the_changes make_it_so add remove delete change update check
    review look take_a_look have_a_look show explain use pick choose ship send save say
    commits committed committing pushed merged amend squash rebase pull stage staged stash open create
    pull_request new_branch a_branch this_branch changes recent current
"""

_GERMAN = """
    ja jawohl jo jep nein nee doch klar genau richtig stimmt gut sehr super prima perfekt toll passt danke vielen dank
    schön dankeschön bitte gerne gern hallo guten_morgen guten_tag tschüss alles in_ordnung einverstanden verstanden
    weiter weitermachen mach mache machen los leg fahr fahre fort fortfahren nochmal noch einmal mal erneut versuch
    versuche versuch's probier es das so und oder dann jetzt beide beides option klingt sieht aus funktioniert stopp
    warte committe committen pushe pushen
"""
_FRENCH = """
    oui ouais non d'accord dac bien très bon super parfait génial merci beaucoup s'il_te_plaît s'il_vous_plaît stp svp
    bonjour salut au_revoir continue continuez continuer vas-y allez-y allez allons-y vas_y fais faites fais-le le la
    les ça c'est cela marche va et ou puis alors maintenant encore réessaie réessaye réessayez essaie à_nouveau
    recommence deux option exactement compris attends arrête commite pousse
"""
_SPANISH = """
    sí vale claro dale bueno bien muy perfecto genial listo de_acuerdo correcto exacto gracias muchas por_favor porfa
    hola buenos_días adiós continúa continuar continúe sigue seguir adelante procede hazlo haz eso esto el la los las
    y o ahora luego otra_vez de_nuevo inténtalo intenta prueba_otra_vez ambos opción entendido funciona espera para
"""
_PORTUGUESE = """
    sim não claro certo beleza bom boa bem muito ótimo perfeito legal valeu obrigado obrigada por_favor olá oi bom_dia
    tchau continue continua continuar prossiga segue siga em_frente pode vai vamos faça faz fazer isso o a e ou agora
    de_novo novamente tente tenta ambos opção entendi funcionou tá está espera pare
"""
_ITALIAN = """
    sì certo va bene benissimo ottimo perfetto d'accordo esatto grazie mille per_favore ciao buongiorno continua
    continuare prosegui procedi vai avanti pure fallo fai questo il la e o ora adesso poi ancora di_nuovo riprova
    entrambi opzione capito funziona aspetta fermati
"""
_DUTCH = """
    ja nee prima goed heel mooi klopt akkoord bedankt dank je u wel dankjewel alsjeblieft graag hallo hoi ga door
    doorgaan verder doe maar het dat en of nu dan opnieuw nog eens probeer beide optie
"""
_POLISH = """
    tak nie dobrze dobra jasne świetnie super dzięki dziękuję proszę cześć kontynuuj dalej zrób to i lub teraz spróbuj
    ponownie jeszcze_raz działa
"""
_TURKISH = """
    evet hayır tamam olur peki güzel harika teşekkürler teşekkür_ederim sağol lütfen merhaba devam et yap bunu ve tekrar
    dene
"""
_RUSSIAN = """
    да ага угу нет ок окей хорошо ладно отлично супер конечно верно точно понял поняла понятно спасибо большое спс
    пожалуйста привет пока давай давайте продолжай продолжайте продолжить продолжаем дальше вперёд делай сделай это так
    и или теперь потом ещё раз снова попробуй повтори оба вариант всё работает готово стоп подожди коммит закоммить
    пуш запушь
"""
_UKRAINIAN = "так ні добре гаразд чудово дякую будь_ласка привіт продовжуй далі давай зроби це і та спробуй ще раз"
_INDONESIAN = "ya iya tidak oke baik bagus sip terima_kasih makasih tolong halo lanjut lanjutkan silakan coba lagi dan"
_VIETNAMESE = "vâng dạ có không được rồi tốt cảm_ơn cám_ơn xin_chào tiếp_tục làm đi thử_lại và nhé bạn"
_HINDI = "हाँ हां जी नहीं ठीक है अच्छा धन्यवाद शुक्रिया नमस्ते जारी रखो रखें आगे बढ़ो करो फिर से कोशिश haan nahi theek hai karo"
_ARABIC = "نعم لا حسنا تمام طيب ممتاز شكرا جزيلا من_فضلك مرحبا تابع استمر أكمل حاول مرة_أخرى"
_KOREAN = """
    네 예 응 넵 ㅇㅇ ㅇㅋ ㄱㄱ 아니 아니요 아니오 그래 좋아 좋아요 좋습니다 맞아 맞아요 알겠어 알겠어요 알겠습니다
    오케이 고마워 고마워요 고맙습니다 감사 감사해요 감사합니다 안녕 안녕하세요 계속 계속해 계속해줘 계속하세요
    계속해주세요 진행 진행해 진행해줘 진행하세요 진행해주세요 해 해줘 해봐 해주세요 주세요 줘 그렇게 다시 시도 시도해
    시도해줘 부탁해 부탁합니다 커밋 커밋해 커밋해줘 커밋하고 푸시 푸시해 푸시해줘 그리고
"""
_CHINESE = """
    好 的 是 对 對 嗯 哦 行 可以 不 不用 不要 没问题 沒問題 没错 沒錯 同意 确认 確認 明白 知道了 收到 很 太 棒 不错
    不錯 完美 谢谢 謝謝 多谢 多謝 感谢 感謝 辛苦 请 請 麻烦 麻煩 你 您 帮我 幫我 再见 再見 继续 繼續 接着 接著 下一步
    开始 開始 执行 執行 做 改 修复 修復 就 这样 這樣 这个 這個 那 都 全部 再 重新 重试 重試 试 試 一次 一下 提交 推送
    并 並 和 然后 然後 吧 了 啊 呀 啦 停 等等 选 選 第 个 個 方案
"""
_JAPANESE = """
    はい ええ うん いいえ いや そう です ですね だね ね よ いい 良い オッケー 了解 しました 承知 わかりました
    分かりました わかった 大丈夫 完璧 ありがとう ございます ございました どうも どうぞ お願い おねがい します よろしく
    こんにちは おはよう お疲れ様 続けて つづけて 続き 続行 進めて すすめて やって して みて ください 下さい それ これ
    で を と も 両方 全部 次 へ もう一度 もう一回 再試行 試して 直して 修正 実行 コミット プッシュ 待って 止めて 番
"""

_OTHER_LANGUAGES = (
    _GERMAN,
    _FRENCH,
    _SPANISH,
    _PORTUGUESE,
    _ITALIAN,
    _DUTCH,
    _POLISH,
    _TURKISH,
    _RUSSIAN,
    _UKRAINIAN,
    _INDONESIAN,
    _VIETNAMESE,
    _HINDI,
    _ARABIC,
    _KOREAN,
    _CHINESE,
    _JAPANESE,
)


def is_small_talk(prompt: str) -> bool:
    """`prompt` is what the user typed, without what a host put around it."""
    text = prompt.strip()
    if len(text) > _MOST_CHARS:
        return False
    text = _plain(re.sub(_SLASH_COMMAND, "", text) if text.startswith("/") else text)
    parts = text.replace("..", " ").translate(_SEPARATORS).split()
    words = [part.strip(".:") for part in parts if any(map(str.isalnum, part))]
    is_question = _is_real_question(text, words)
    shared = (_SHARED_REPLIES,) if is_question else (_SHARED_REPLIES, _SHARED_ORDERS)

    def is_in(*listings: str) -> bool:
        return _is_made_of(words, _vocabulary(*shared, *listings))

    # Most text fails in all the other languages at once, which spares trying each.
    is_english = is_in(_ENGLISH_REPLIES, "" if is_question else _ENGLISH_ORDERS)
    return is_english or (is_in(*_OTHER_LANGUAGES) and any(map(is_in, _OTHER_LANGUAGES)))


def _is_real_question(text: str, words: Sequence[str]) -> bool:
    """Memory may know the answer to "do we squash?". "Can you squash?" only tells the agent what to do."""
    spaced = f" {' '.join(words)} "
    if any(phrase in spaced for phrase in _ASKS_ABOUT_HABITS):
        return True
    return "?" in text and not any(phrase in spaced for phrase in _ASKS_THE_AGENT)


@cache
def _vocabulary(*listings: str) -> frozenset[str]:
    entries = _plain("|".join(" ".join(listings).split())).replace("_", " ").split("|")
    return frozenset(" ".join(entry.split()) for entry in entries)


def _is_made_of(words: list[str], vocabulary: frozenset[str]) -> bool:
    ends = {0}  # the places up to which the words are known
    for start, word in enumerate(words):
        if start > max(ends):
            return False
        if start not in ends:
            continue
        if word in vocabulary or _is_choice(word) or _unstretched(word) in vocabulary:
            ends.add(start + 1)
        for phrase in _phrases(vocabulary).get(word, ()):
            if words[start : start + len(phrase)] == phrase:
                ends.add(start + len(phrase))
    return len(words) in ends


@cache
def _phrases(vocabulary: frozenset[str]) -> dict[str, list[list[str]]]:
    """The entries of several words, by their first."""
    phrases: dict[str, list[list[str]]] = {}
    for phrase in (entry.split() for entry in vocabulary if " " in entry):
        phrases.setdefault(phrase[0], []).append(phrase)
    return phrases


def _is_choice(word: str) -> bool:
    return not word[0].isalpha() and re.fullmatch(_CHOICE, word) is not None


def _unstretched(word: str) -> str:
    """Without the repeats of its last letter, as in "yesss"."""
    stem = word.rstrip(word[-1])
    return stem + word[-1] if stem and word.endswith(word[-1] * 3) else word


def _plain(text: str) -> str:
    """In lower case, without accents or emoji, and with spaces around each Chinese or Japanese character."""
    if text.isascii():
        return text.lower()
    text = unicodedata.normalize("NFKD", text.replace("’", "'").replace("؟", "?").casefold())
    replacements = {}
    for character in set(text):
        if character.isascii():
            continue
        if unicodedata.category(character)[0] in "PSZC" or character == "\ufe0f":  # The last follows many an emoji.
            replacements[ord(character)] = " "
        elif "\u3040" <= character <= "\u9fff":
            replacements[ord(character)] = f" {character} "
        elif "\u0300" <= character <= "\u036f" or "\u064b" <= character <= "\u0655":  # accents, and Arabic vowels
            replacements[ord(character)] = ""
    return text.translate(replacements)
