//! The ways in which a checkpoint may name its language.

const NAMES: &str = "\
    afrikaans=af,albanian=sq,amharic=am,arabic=ar,armenian=hy,assamese=as,azerbaijani=az,bashkir=ba,basque=eu,\
    belarusian=be,bengali=bn,bosnian=bs,breton=br,bulgarian=bg,burmese=my,cantonese=yue,castilian=es,catalan=ca,\
    chinese=zh,croatian=hr,czech=cs,danish=da,dutch=nl,english=en,estonian=et,faroese=fo,finnish=fi,flemish=nl,\
    french=fr,galician=gl,georgian=ka,german=de,greek=el,gujarati=gu,haitian=ht,haitian creole=ht,hausa=ha,\
    hawaiian=haw,hebrew=he,hindi=hi,hungarian=hu,icelandic=is,indonesian=id,italian=it,japanese=ja,javanese=jw,\
    kannada=kn,kazakh=kk,khmer=km,korean=ko,lao=lo,latin=la,latvian=lv,letzeburgesch=lb,lingala=ln,lithuanian=lt,\
    luxembourgish=lb,macedonian=mk,malagasy=mg,malay=ms,malayalam=ml,maltese=mt,mandarin=zh,maori=mi,marathi=mr,\
    moldavian=ro,moldovan=ro,mongolian=mn,myanmar=my,nepali=ne,norwegian=no,nynorsk=nn,occitan=oc,panjabi=pa,\
    pashto=ps,persian=fa,polish=pl,portuguese=pt,punjabi=pa,pushto=ps,romanian=ro,russian=ru,sanskrit=sa,serbian=sr,\
    shona=sn,sindhi=sd,sinhala=si,sinhalese=si,slovak=sk,slovenian=sl,somali=so,spanish=es,sundanese=su,swahili=sw,\
    swedish=sv,tagalog=tl,tajik=tg,tamil=ta,tatar=tt,telugu=te,thai=th,tibetan=bo,turkish=tr,turkmen=tk,\
    ukrainian=uk,urdu=ur,uzbek=uz,valencian=ca,vietnamese=vi,welsh=cy,yiddish=yi,yoruba=yo";

/// From a code such as `hi`, its token `<|hi|>`, or its English name.
pub fn code_of(spelling: &str) -> String {
    let bare = spelling.trim_matches(['<', '|', '>']).to_lowercase();
    let named = NAMES.split(',').find_map(|entry| entry.strip_prefix(&bare)?.strip_prefix('='));
    named.map_or(bare, str::to_owned)
}

#[test]
fn a_language_has_one_code_however_it_is_named() {
    assert_eq!(["hi", "<|hi|>", "HI", "hindi", "Hindi"].map(code_of), ["hi"; 5]);
    assert_eq!(["malay", "malayalam", "haitian creole", "klingon"].map(code_of), ["ms", "ml", "ht", "klingon"]);
}
