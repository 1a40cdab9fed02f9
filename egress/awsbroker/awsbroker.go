// Package awsbroker lets a guest call AWS, and servers like it, without giving it a key. The guest's SDK signs with
// placeholders, and the gateway signs each request again, with Signature Version 4.
package awsbroker

import (
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"

	"github.com/sandbox/sandbox/egress"
)

// An Account is an [egress.Protocol] for the hosts of some services. The broker needs no source. The guest finds
// placeholders in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
type Account struct {
	// Host is HOST[:PORT] or *.DOMAIN[:PORT], as in a rule.
	Host string
	// Credentials sign the requests. The default is the SDK's usual chain on the host: variables, profiles, and roles.
	Credentials aws.CredentialsProvider
	// Profile picks one in that chain.
	Profile string
	// Allow lets through calls that hand out credentials, each as SERVICE:ACTION or SERVICE:*.
	Allow []string
}

var (
	errURL    = errors.New("write aws://HOST[:PORT], and after a ? any of profile=NAME and allow=SERVICE:ACTION")
	allowance = regexp.MustCompile(`^[\w-]+:(\w+|\*)$`)
)

// Parse reads aws://HOST[:PORT]. Its query may have profile=NAME and allow=SERVICE:ACTION.
func Parse(text string) (Account, error) {
	u, err := url.Parse(text)
	if err != nil || u.Scheme != "aws" || u.User != nil || strings.Trim(u.Path, "/")+u.Fragment != "" {
		return Account{}, errURL
	}
	query, err := url.ParseQuery(u.RawQuery)
	a := Account{Host: u.Host, Profile: query.Get("profile"), Allow: query["allow"]}
	query.Del("profile")
	query.Del("allow")
	if err != nil || len(query) > 0 {
		return Account{}, errURL
	}
	_, err = a.Bind()
	return a, err
}

// Bind implements [egress.Protocol].
func (a Account) Bind() (egress.Binding, error) {
	if a.Host == "" || slices.ContainsFunc(a.Allow, func(text string) bool { return !allowance.MatchString(text) }) {
		return egress.Binding{}, errURL
	}
	var options []string
	for _, text := range slices.Sorted(slices.Values(a.Allow)) {
		options = append(options, "allow="+text)
	}
	s := &signer{allow: slices.Clone(a.Allow), credentials: &chain{profile: a.Profile}}
	switch {
	case a.Credentials != nil && a.Profile != "":
		return egress.Binding{}, errors.New("an account has either Credentials or a Profile")
	case a.Credentials != nil:
		s.credentials = a.Credentials
		options = append(options, "own-credentials") // so that a ceiling with these lets no file use the host's chain
	case a.Profile != "":
		options = append(options, "profile="+url.QueryEscape(a.Profile))
	}
	u := url.URL{Scheme: "aws", Host: strings.ToLower(a.Host), RawQuery: strings.Join(options, "&")}
	return egress.Binding{URL: u.String(), Host: a.Host, Signer: s, Env: env}, nil
}

func env(id *egress.Identity, _ string) map[string]string {
	return map[string]string{
		"AWS_ACCESS_KEY_ID": placeholderID(id), "AWS_SECRET_ACCESS_KEY": fmt.Sprintf("%.20x", id.Derive("aws secret key")),
	}
}

// placeholderID is the guest's access key id. It has the shape of a real one.
func placeholderID(id *egress.Identity) string {
	return fmt.Sprintf("AKIA%.8X", id.Derive("aws key id"))
}
