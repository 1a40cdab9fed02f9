package egress

import (
	"net/http"
	"slices"
	"strings"
)

// gitServices has the service of git's HTTP protocol that each preset stands for. In a rule, a preset takes the place
// of a method, and the path is then that of a repository.
var gitServices = map[string]string{"GIT-FETCH": "git-upload-pack", "GIT-PUSH": "git-receive-pack"}

// matchesGit reports whether a request, whose path is given, is a part of what one of the rule's presets stands for.
// With isLoose it accepts any method, query and letter case.
func (r rule) matchesGit(req *http.Request, path string, isLoose bool) bool {
	pattern := r.path
	if isLoose {
		pattern = strings.ToLower(strings.ReplaceAll(pattern, "%2F", "/"))
		path = strings.TrimSuffix(strings.ToLower(path), "/")
	}
	for _, method := range r.methods {
		service := gitServices[method]
		if service == "" {
			continue
		}
		repository, isCall := strings.CutSuffix(path, "/"+service)
		isCall = isCall && (isLoose || req.Method == http.MethodPost && req.URL.RawQuery == "")
		if !isCall {
			repository, isCall = strings.CutSuffix(path, "/info/refs")
			isCall = isCall && asksForService(req, service, isLoose)
		}
		if isLoose || !r.tree { // "/team.git" is not below "/team/"
			repository = strings.TrimSuffix(repository, ".git")
		}
		if isCall && r.matchesPath(strings.TrimSuffix(pattern, ".git"), repository) {
			return true
		}
	}
	return false
}

// asksForService reports whether a request for a repository's refs is the first step of a service.
func asksForService(req *http.Request, service string, isLoose bool) bool {
	if isLoose {
		return slices.Contains(req.URL.Query()["service"], service)
	}
	return req.Method == http.MethodGet && req.URL.RawQuery == "service="+service
}
