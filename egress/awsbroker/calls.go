package awsbroker

import (
	"net/http"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/egress"
)

// This file recognizes the calls that would give a guest a credential of its own. It goes by names, so it is a second
// line of defence behind the account's own permissions.

var (
	// issuers are the services in which nearly every call is such.
	issuers = []string{"sts", "cognito-identity", "eks-auth", "rolesanywhere", "signin", "sso-oauth", "awsssoportal"}
	// harmless are the calls that are known not to be, despite their service or their name.
	harmless = regexp.MustCompile(`(?i)^(GetCallerIdentity|GetAccessKeyInfo|DecodeAuthorizationMessage|` +
		`GetAccessKeyLastUsed|GetAccountPasswordPolicy|(List|Delete)\w+|DescribeKeyPairs)$`)
	issuingAction = regexp.MustCompile(`(?i)credential|token$|accesskey|apikey|loginprofile|password|secretvalue|` +
		`assumerole|keypair|presigned|signingcertificate|sshpublickey|initiateauth|accessdetails|(start|resume)session`)
	// issuingPath matches the paths of such calls in the services that name no action.
	issuingPath = regexp.MustCompile(`(?i)^(/v\d+|/[\d-]{10})?/[^/]*(credential|token|apikey)[^/]*$|` +
		`/(credentials?|(cli|web|auth|authorization-|access-)?tokens?|apikeys)(/|$)`)
	// userServices are those whose paths and bodies are an application's own, or a model's name and its prompt.
	userServices = []string{"execute-api", "lambda", "es", "aoss", "bedrock", "vpc-lattice-svcs"}
	// awsHost matches AWS's own hosts, which refuse a signature for another service. Other servers may not.
	awsHost = regexp.MustCompile(`\.(amazonaws\.com(\.cn)?|api\.aws|on\.aws)(:\d+)?$`)
)

// checkCall refuses a call that hands out credentials, unless allow names it. body is nil if it is streamed.
func checkCall(req *http.Request, asked scope, body []byte, allow []string) error {
	if slices.Contains(allow, asked.service+":*") {
		return nil
	}
	if isForm(req) && req.Header.Get("Content-Encoding") != "" && asked.service != "monitoring" {
		return egress.Refuse("a compressed form could hide its action")
	}
	for _, action := range issuingActions(req, asked, body) {
		name := asked.service + ":" + action
		if !slices.ContainsFunc(allow, func(allowed string) bool { return strings.EqualFold(allowed, name) }) {
			return egress.Refuse("%.100s hands out credentials; to let it, add ?allow=%.100[1]s to the broker's URL", name)
		}
	}
	return nil
}

func isForm(req *http.Request) bool {
	return strings.Contains(strings.ToLower(req.Header.Get("Content-Type")), "form-urlencoded")
}

// issuingActions lists the actions that a server could take req for, and that hand out credentials. An action that has
// no name in the request is "*".
func issuingActions(req *http.Request, asked scope, body []byte) []string {
	cleaned := path.Clean("/" + strings.ToLower(req.URL.Path))
	if asked.isStorage() {
		return storageActions(req, cleaned)
	}
	isUsers := slices.Contains(userServices, asked.service)
	if isUsers && awsHost.MatchString(req.Host) {
		return nil
	}
	actions := slices.Concat(formActions(req.URL.RawQuery), formActions(string(body)))
	for _, target := range req.Header["X-Amz-Target"] {
		actions = append(actions, strings.TrimSpace(target[strings.LastIndexByte(target, '.')+1:]))
	}
	if _, operation, found := strings.Cut(req.URL.Path, "/operation/"); found {
		actions = append(actions, strings.Trim(operation, "/"))
	}
	isIssuer := slices.Contains(issuers, asked.service)
	if isIssuer && len(actions) == 0 || !isUsers && issuingPath.MatchString(cleaned) {
		return []string{"*"}
	}
	return slices.DeleteFunc(actions, func(action string) bool {
		return harmless.MatchString(action) || !isIssuer && !issuingAction.MatchString(action)
	})
}

// storageActions is issuingActions for S3, and for the servers that also issue credentials at their S3 address.
func storageActions(req *http.Request, cleaned string) []string {
	switch {
	case req.URL.Query().Has("session"):
		return []string{"CreateSession"}
	case strings.HasSuffix(cleaned, "/accessgrantsinstance/dataaccess"):
		return []string{"GetDataAccess"}
	case strings.HasPrefix(cleaned, "/minio/"), cleaned == "/" && isForm(req), len(formActions(req.URL.RawQuery)) > 0:
		return []string{"*"}
	}
	return nil
}

// formActions returns each value of Action in a form, in any letter case.
func formActions(form string) (actions []string) {
	for field := range strings.FieldsFuncSeq(form, func(r rune) bool { return r == '&' || r == ';' }) {
		rawName, rawValue, _ := strings.Cut(field, "=")
		if name, _ := url.QueryUnescape(rawName); !strings.EqualFold(strings.TrimSpace(name), "Action") {
			continue
		}
		value, _ := url.QueryUnescape(rawValue) // what is malformed is no action
		if actions = append(actions, strings.TrimSpace(value)); len(actions) > maxActions {
			return []string{"Credentials"} // no real request has more than one
		}
	}
	return actions
}

const maxActions = 8
