package grammar

import (
	"context"
	"fmt"
	"sync"
)

// Each expression accepts only valid values of its format, in their usual spelling.
const (
	year     = `(000[1-9]|00[1-9]\d|0[1-9]\d\d|[1-9]\d{3})`
	byFour   = `(0[48]|[2468][048]|[13579][26])`
	monthDay = `((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)`
	date     = `(` + year + `-` + monthDay + `|(\d\d` + byFour + `|` + byFour + `00)-02-29)`
	clock    = `([01]\d|2[0-3]):[0-5]\d`
	dayTime  = clock + `:[0-5]\d(\.\d{1,9})?(Z|[+-]` + clock + `)`
	seconds  = `\d{1,6}S`
	minutes  = `\d{1,6}M(` + seconds + `)?`
	hours    = `T(\d{1,6}H(` + minutes + `)?|` + minutes + `|` + seconds + `)`
	hex      = `[0-9a-fA-F]`
	octet    = `(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)`
	domain   = `([a-z0-9](-?[a-z0-9]){0,24}\.){1,3}[a-z]{2,12}`
	urlPart  = `([\w.~!$&'()*+,;=:@/?-]|%` + hex + hex + `)*`
	ipv4     = octet + `(\.` + octet + `){3}`
	group    = hex + `{1,4}`
	label    = `[a-z0-9](-?[a-z0-9]){0,24}`
	webURL   = `https?://` + domain + `(/` + urlPart + `(#` + urlPart + `)?)?`
	segment  = `([\w.~-]|%` + hex + hex + `)+`
	pointer  = `(/([^/~]|~[01])*)*`
	natural  = `(0|[1-9]\d{0,8})`
	duration = `P(\d{1,6}W|\d{1,6}D(` + hours + `)?|` + hours + `)`

	// Regular expressions that every dialect reads, with one level of groups.
	regexEscape = `\\[dDsSwW.+*?()|^$/\\\[\]{}]`
	regexAtom   = `([\w ,:;=@#%/<>'!.-]|` + regexEscape + `|\[\^?(a-z|A-Z|a-f|A-F|0-9|1-9|[\w .,:@%+/]|` + regexEscape + `)+-?\])`
	regexRepeat = `([*+?]|\{[1-9]\d?,?\}|\{[01],[1-9]\d?\})?`
	regexPlain  = `(` + regexAtom + regexRepeat + `|\|)*`
	regex       = `\^?(` + regexPlain + `\(` + regexPlain + `\)` + regexRepeat + `)*` + regexPlain + `\$?`
)

// ipv6 has eight groups, or up to seven around a pair of colons.
func ipv6() string {
	groups := func(most int) string {
		if most == 0 {
			return ""
		}
		return fmt.Sprintf(`(%s(:%s){0,%d})?`, group, group, most-1)
	}
	expr := group + `(:` + group + `){7}`
	for before := range 8 {
		expr += "|" + groups(before) + "::" + groups(7-before)
	}
	return "(" + expr + ")"
}

// formatExpression returns "" for a format that JSON Schema does not define.
func formatExpression(name string) string {
	switch name {
	case "date":
		return date
	case "time":
		return dayTime
	case "date-time":
		return date + "T" + dayTime
	case "duration":
		return duration
	case "period":
		return date + "T" + dayTime + "/" + duration
	case "uuid":
		return hex + `{8}(-` + hex + `{4}){3}-` + hex + `{12}`
	case "uuid4":
		return hex + `{8}-` + hex + `{4}-4` + hex + `{3}-[89abAB]` + hex + `{3}-` + hex + `{12}`
	case "ipv4", "ip-address":
		return ipv4
	case "ipv6":
		return ipv6()
	case "hostname", "idn-hostname", "host-name":
		return label + `(\.` + label + `){0,3}`
	case "email", "idn-email":
		return `\w([.+-]?\w){0,30}@` + domain
	case "uri", "iri":
		return webURL
	case "uri-reference", "iri-reference":
		return `(` + webURL + `|/?(` + segment + `/)*(` + segment + `)?(\?` + urlPart + `)?(#` + urlPart + `)?)`
	case "uri-template":
		return `(https?://` + domain + `)?(/(` + segment + `|\{\w+\})+)*/?`
	case "json-pointer":
		return pointer
	case "relative-json-pointer":
		return natural + `(#|` + pointer + `)`
	case "regex":
		return regex
	case "semver":
		return natural + `\.` + natural + `\.` + natural + `(-[a-z]+(\.` + natural + `)?)?`
	}
	return ""
}

// formats holds the automaton of each format that has been used, by name.
var formats sync.Map

// compileFormat returns nil for a format that is only an annotation.
func compileFormat(name string) (*dfa, error) {
	if known, ok := formats.Load(name); ok {
		return known.(*dfa), nil
	}
	expr := formatExpression(name)
	if expr == "" {
		return nil, nil
	}
	// The work is not the schema's, whose fate must not depend on what came before it.
	d, err := compilePattern("^"+expr+"$", newBudget(context.Background()))
	if err == nil {
		formats.Store(name, d)
	}
	return d, err
}
