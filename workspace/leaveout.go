package workspace

import (
	"fmt"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/git/alias"
	"github.com/sandbox/sandbox/internal/git/gitrepo"
	"github.com/sandbox/sandbox/internal/git/ignore"
	"github.com/sandbox/sandbox/internal/sys/fileops"
)

var (
	envNames = newNameList([]string{".env*"})
	// A directory of one of these names is source, such as a package that reads such files.
	credentialFiles = newNameList(strings.Fields(`
		.dev.vars .netrc _netrc .pgpass .my.cnf .htpasswd .git-credentials
		id_rsa id_dsa id_ecdsa id_ecdsa_sk id_ed25519 id_ed25519_sk *.key *.p8 *.p12 *.pfx *.ppk *.jks *.keystore *.kdbx
		.dockercfg kubeconfig *.kubeconfig .boto .s3cfg .vault-token
		application_default_credentials.json credentials.json client_secret*.json
		.terraformrc credentials.tfrc.json *.tfstate *.tfstate.backup
		.npmrc .yarnrc .yarnrc.yml .pypirc pip.conf pip.ini .condarc auth.json auth.toml nuget.config`))
	// These may start at the checkout's own name.
	credentialPlaces = newNameList(strings.Fields(`
		**/.ssh/** **/.gnupg/** **/.aws/** **/.azure/** **/.kube/** **/.oci/** **/.docker/config.json
		**/.config/gcloud/** **/.config/gh/** **/.config/git/credentials
		**/.cargo/credentials **/.cargo/credentials.toml **/.gem/credentials **/.bundle/config
		**/.m2/settings*.xml **/.gradle/gradle.properties`))
	translation   = regexp.MustCompile(`(^|/)(locales?|i18n|l10n|lang|translations)/([^/]+/)?auth\.json$`)
	reservedNames = newNameList([]string{".hg", ".svn", ".jj", ".bzr", stagePrefix + "*"})
)

// A nameList matches its paths under any spelling that some filesystem would accept.
type nameList struct{ ignore.List }

func newNameList(patterns []string) nameList {
	return nameList{ignore.Parse(alias.Letters(strings.Join(patterns, "\n")), false)}
}

func (l nameList) covers(name string, isDir bool) bool {
	letters, meant := alias.Letters(name), alias.Path(name)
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

func checkPatterns(patterns []string) error {
	for _, pattern := range patterns {
		if err := ignore.Check(pattern); err != nil {
			return fmt.Errorf("pattern %q: %w", pattern, err)
		}
	}
	return nil
}

// reason is empty for a path that may be copied.
func (f filter) reason(name string, isDir bool) Reason {
	switch {
	case alias.IsGit(path.Base(name)), reservedNames.covers(path.Base(name), isDir), fileops.IsDraft(name):
		return Reserved
	case f.requested.covers(name, isDir):
		return Requested
	case f.isCredential(name, isDir) && !f.keep.Covers(name, isDir):
		return Credential
	}
	return ""
}

func (f filter) isCredential(name string, isDir bool) bool {
	return envNames.covers(name, isDir) || credentialPlaces.covers(f.top+"/"+name, isDir) ||
		!isDir && credentialFiles.covers(path.Base(name), false) && !translation.MatchString(name)
}

// sniffSize is how much of a file's start decides whether it is a key.
const sniffSize = 64 << 10

var (
	pemKey = regexp.MustCompile(`(?m)^[ \t]*-{4,5} ?BEGIN [A-Z0-9 ]*PRIVATE KEY`)
	// A program or a manual that quotes a key is not a key's file.
	pemStart     = regexp.MustCompile(`^(\s*#.*\n)*\s*(-{4,5} ?BEGIN |Bag Attributes|Key Attributes|Certificate:|Private-Key:)`)
	jsonKey      = regexp.MustCompile(`"private_?[kK]ey"\s*:\s*"-----BEGIN `)
	bareKeyStart = regexp.MustCompile(`^(\s*#.*\n)*\s*(AGE-SECRET-KEY-1|PuTTY-User-Key-File-)`)
	kubeLogin    = regexp.MustCompile(`(?m)^\s+(client-key-data|token|password): +\S`)
	kubeStart    = regexp.MustCompile(`^(\s*(#.*|---)\n)*\s*(apiVersion|kind|clusters):`)
	// Dropping the zeros makes ASCII of UTF-16.
	plainText = strings.NewReplacer("\x00", "", "\xff\xfe", "", "\xfe\xff", "", "\ufeff", "")
)

// sniff is like [filter.reason], for how a file starts.
func sniff(name string, start []byte) Reason {
	name, text := strings.ToLower(path.Base(name)), string(start)
	if len(start) > 1 && (start[0] >= 0xef || start[0] == 0 || start[1] == 0) {
		text = plainText.Replace(text)
	}
	isGitConfig := slices.Contains([]string{".gitmodules", ".lfsconfig"}, name) || strings.Contains(name, "gitconfig") ||
		name == "config" && strings.Contains(text, "[core]")
	switch {
	case strings.Contains(text, "PRIVATE KEY") && holdsPEMKey(name, text), bareKeyStart.MatchString(text):
		return PrivateKey
	case isGitConfig && gitrepo.HoldsCredential(text), isKubeconfig(text):
		return Credential
	}
	return ""
}

func holdsPEMKey(name, text string) bool {
	if strings.HasPrefix(strings.TrimSpace(text), "{") {
		return jsonKey.MatchString(text)
	}
	return (path.Ext(name) == ".pem" || pemStart.MatchString(text)) && pemKey.MatchString(text)
}

func isKubeconfig(text string) bool {
	return strings.Contains(text, "\nusers:") && kubeStart.MatchString(text) && kubeLogin.MatchString(text)
}
