package workspace

import (
	"fmt"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/git/ignore"
	"github.com/sandbox/sandbox/internal/sys/fileops"
)

var (
	envNames = newNameList([]string{".env*"})
	// credentialFiles matches only files. A directory with such a name is source, such as a package that reads such files.
	credentialFiles = newNameList(strings.Fields(`
		.dev.vars .netrc _netrc .pgpass .my.cnf .htpasswd .git-credentials
		id_rsa id_dsa id_ecdsa id_ecdsa_sk id_ed25519 id_ed25519_sk *.key *.p8 *.p12 *.pfx *.ppk *.jks *.keystore *.kdbx
		.dockercfg kubeconfig *.kubeconfig .boto .s3cfg .vault-token
		application_default_credentials.json credentials.json client_secret*.json
		.terraformrc credentials.tfrc.json *.tfstate *.tfstate.backup
		.npmrc .yarnrc .yarnrc.yml .pypirc pip.conf pip.ini .condarc auth.json auth.toml nuget.config`))
	// credentialPlaces matches paths, which may start at the checkout's own name.
	credentialPlaces = newNameList(strings.Fields(`
		**/.ssh/** **/.gnupg/** **/.aws/** **/.azure/** **/.kube/** **/.oci/** **/.docker/config.json
		**/.config/gcloud/** **/.config/gh/** **/.config/git/credentials
		**/.cargo/credentials **/.cargo/credentials.toml **/.gem/credentials **/.bundle/config
		**/.m2/settings*.xml **/.gradle/gradle.properties`))
	translation   = regexp.MustCompile(`(^|/)(locales?|i18n|l10n|lang|translations)/([^/]+/)?auth\.json$`)
	reservedNames = newNameList([]string{".hg", ".svn", ".jj", ".bzr", stagePrefix + "*"})
)

// A nameList matches its paths under any spelling that some filesystem would accept.
type nameList struct {
	ignore.List
	// needsDot says that each pattern has a name that starts with a dot, so that most paths can be ruled out at once.
	needsDot bool
}

func newNameList(patterns []string) nameList {
	lacksDot := func(pattern string) bool { return !dotName.MatchString(pattern) }
	list := ignore.Parse(foldLetters(strings.Join(patterns, "\n")), false)
	return nameList{list, !slices.ContainsFunc(patterns, lacksDot)}
}

// dotName matches a pattern in which some name starts with a dot.
var dotName = regexp.MustCompile(`^([\w*/]*/)?\.`)

// covers reports whether the list matches name, or a directory above it, as Unix or as Windows would read the path.
func (l nameList) covers(name string, isDir bool) bool {
	if l.needsDot && isPlain(name) && !strings.HasPrefix(name, ".") && !strings.Contains(name, "/.") {
		return false
	}
	letters, meant := foldLetters(name), foldPath(name)
	return l.Covers(letters, isDir) || meant != letters && l.Covers(meant, isDir)
}

// A filter says what is left out by its name.
type filter struct {
	requested nameList
	keep      ignore.List
	// top is the checkout's own name.
	top string
}

func newFilter(r record) filter {
	return filter{newNameList(r.LeaveOut), ignore.Parse(strings.Join(r.Keep, "\n"), false), filepath.Base(r.Dir)}
}

// checkPatterns refuses a pattern of [Options] that could never match.
func checkPatterns(patterns []string) error {
	for _, pattern := range patterns {
		if err := ignore.Check(pattern); err != nil {
			return fmt.Errorf("pattern %q: %w", pattern, err)
		}
	}
	return nil
}

// reason returns why a path is left out for its name, or "" if the path may be copied.
func (f filter) reason(name string, isDir bool) Reason {
	switch {
	case mayBeGitDir(path.Base(name)), reservedNames.covers(path.Base(name), isDir), fileops.IsDraft(name):
		return Reserved
	case f.requested.covers(name, isDir):
		return Requested
	case f.isCredential(name, isDir) && !f.keep.Covers(name, isDir):
		return Credential
	}
	return ""
}

// isCredential reports whether a path is on the default list of names that hold credentials.
func (f filter) isCredential(name string, isDir bool) bool {
	if !isDir && isJudgedByContents(name) {
		return credentialPlaces.covers(f.top+"/"+name, false) || envNames.covers(path.Dir(name), true)
	}
	return envNames.covers(name, isDir) || credentialPlaces.covers(f.top+"/"+name, isDir) ||
		!isDir && credentialFiles.covers(path.Base(name), false) && !translation.MatchString(name)
}
