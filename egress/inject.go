package egress

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// fillURL replaces the placeholders in the query of req. It refuses a secret or a placeholder anywhere else in the
// method or the URL, whether escaped or not.
func (x *inspection) fillURL(req *http.Request) error {
	u := req.URL
	if err := x.checkNoSecrets(req.Method, u.Path, u.EscapedPath()); err != nil {
		return err
	}
	if name, found := findSecret(x.values, u.RawQuery); found {
		return deny(x.session.to, RealSecret, name)
	}
	parts := strings.Split(u.RawQuery, "&")
	for i, part := range parts {
		rawName, rawValue, _ := strings.Cut(part, "=")
		name, _ := url.QueryUnescape(rawName) // what is malformed is searched as it stands
		value, _ := url.QueryUnescape(rawValue)
		filled, err := x.fill(place{inQuery, name}, value)
		if err != nil {
			return err
		}
		rest := []string{rawName, name, rawValue, name + "=" + value}
		if filled != value {
			parts[i], rest = rawName+"="+url.QueryEscape(filled), rest[:2]
		}
		if err := x.checkNoSecrets(rest...); err != nil {
			return err
		}
	}
	u.RawQuery = strings.Join(parts, "&")
	return nil
}

// fillHeaders replaces the placeholders in the headers of req with real values.
func (x *inspection) fillHeaders(req *http.Request) (err error) {
	for name, values := range req.Header {
		if err := x.checkNoSecrets(strings.ToLower(name)); err != nil {
			return err
		}
		for i, value := range values {
			if values[i], err = x.fillHeader(place{inHeader, name}, value); err != nil {
				return err
			}
		}
	}
	return nil
}

// fillHeader returns one header value with its placeholders replaced, also inside Basic authentication.
func (x *inspection) fillHeader(header place, value string) (string, error) {
	scheme, token, _ := strings.Cut(value, " ")
	login, err := base64.StdEncoding.DecodeString(strings.TrimSpace(token))
	if err != nil || !strings.EqualFold(scheme, "Basic") {
		return x.fill(header, value)
	}
	if err := x.checkNoSecrets(value); err != nil {
		return "", err
	}
	filled, err := x.fill(header, string(login))
	if err != nil || filled == string(login) {
		return value, err
	}
	token = base64.StdEncoding.EncodeToString([]byte(filled))
	x.injectedForms = append(x.injectedForms, strings.TrimRight(token, "="))
	return scheme + " " + token, nil
}

// fill puts real values in place of the placeholders in text, which must all be bound to where it stands.
func (x *inspection) fill(at place, text string) (string, error) {
	if name, found := findSecret(x.values, text); found {
		return "", deny(x.session.to, RealSecret, name)
	}
	if _, found := findSecret(x.placeholders, text); !found {
		return text, nil
	}
	var pairs []string
	for _, secret := range x.rules.secrets {
		mark := x.session.gateway.opts.Identity.mark(secret.name)
		if !strings.Contains(text, mark) {
			continue
		}
		if err := x.checkBound(secret, at, text); err != nil {
			return "", err
		}
		placeholder, value, err := x.resolve(secret, text)
		if err != nil {
			return "", err
		}
		if placeholder == "" || strings.Contains(strings.Replace(text, placeholder, "", 1), mark) {
			return "", x.misplaced(secret, "it is incomplete or repeated, or is a token from before the secret changed")
		}
		pairs = append(pairs, placeholder, value)
		x.noteInjected(secret.name, at, value)
	}
	return strings.NewReplacer(pairs...).Replace(text), nil
}

// checkBound refuses a secret for this request, or for that place in it, and says how to bind it there. text is what
// stands there.
func (x *inspection) checkBound(secret binding, at place, text string) error {
	to := x.session.to
	isIssued := strings.Contains(text, issuedPrefix+x.session.gateway.opts.Identity.mark(secret.name))
	switch {
	case x.req.URL.Scheme != "https":
		return x.misplaced(secret, "secrets go only over HTTPS")
	case !secret.appliesTo(to, x.req):
		return x.misplaced(secret, secret.name+" is not for this host, method or path")
	case at.kind == inForm, slices.Contains(secret.places, at):
		return nil
	case isIssued && at == place{inHeader, "Authorization"}: // OAuth's own place, wherever the secret itself goes
		return nil
	}
	name := x.loggable(at.name[:min(len(at.name), maxName)])
	field, flag := "Headers", name
	if at.kind == inQuery {
		field, flag = "Query", "?"+name
	}
	const format = "to let the %s %s carry %s, name it in Secret.%s, or give --secret %[3]s@%[5]s=%[6]s"
	return x.misplaced(secret, fmt.Sprintf(format, at.kind, name, secret.name, field, to, flag))
}

func (x *inspection) misplaced(secret binding, detail string) error {
	denial := deny(x.session.to, MisplacedPlaceholder, secret.name)
	denial.Detail = detail
	return denial
}

// resolve finds a secret's placeholder in text, and what it stands for: the secret's value, or a token issued for that.
func (x *inspection) resolve(secret binding, text string) (placeholder, value string, err error) {
	g := x.session.gateway
	if value, err = secret.value(x.req.Context()); err != nil {
		return "", "", err
	}
	g.used.add(secret.name, value)
	x.grantor = grantor{secret.name, value}
	if placeholder = g.opts.Identity.findPlaceholder(secret.name, text); placeholder == "" {
		placeholder, value = openIssued(g.opts.Identity, secret.name, g.used.of(secret.name), text)
	}
	x.sentPlaceholder = placeholder
	return placeholder, value, nil
}

// noteInjected lists a secret for events, and the forms of its value for masking.
func (x *inspection) noteInjected(name string, at place, value string) {
	x.injectedForms = append(x.injectedForms, value)
	if at.kind != inHeader {
		quoted, _ := json.Marshal(value) // a string always marshals
		x.injectedForms = append(x.injectedForms, url.QueryEscape(value), string(quoted[1:len(quoted)-1]))
	}
	if !slices.Contains(x.injected, name) {
		x.injected = append(x.injected, name)
	}
}
