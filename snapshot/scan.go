package snapshot

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/sandbox/sandbox/internal/store/catalog"
)

// A Finding is a secret's value in a snapshot.
type Finding struct {
	// Secret is the name that the value was given under.
	Secret string `json:"secret"`
	// Path is the file's path, or starts with "(memory)" or "(disk)". A secret's value in the path is masked.
	Path  string `json:"path"`
	Count int    `json:"count"`
}

// Scan looks for secrets in a snapshot's file names, files and decrypted memory: as they are, in base64 and in UTF-16.
// The map secrets has each value by its name. Scan returns the first thousand findings.
func (s *Store) Scan(ctx context.Context, id ID, secrets map[string]string) ([]Finding, error) {
	values := map[string][]string{}
	for name, value := range secrets {
		if value == "" {
			return nil, fmt.Errorf("the value of %.64q is empty", name)
		}
		values[name] = []string{value}
	}
	scanner := catalog.NewScanner(values)
	err := s.withSnapshot(ctx, id, func(t *catalog.Tx, found catalog.Snapshot) error {
		trees := treesOf(found)
		for _, place := range slices.Sorted(maps.Keys(trees)) {
			if trees[place].IsZero() {
				continue
			}
			if err := t.WriteTree(ctx, trees[place], "scan", scanner.Over(place, nil)); err != nil {
				return err
			}
		}
		if found.Memory == nil {
			return nil
		}
		keys, err := t.SecretsOf(found)
		if err != nil {
			return err
		}
		for _, part := range []string{catalog.MemoryPart, catalog.DiskPart} {
			if err := t.Unseal(ctx, found, keys, part, scanner.Over("("+part+")", nil)); err != nil {
				return err
			}
		}
		return nil
	})
	var findings []Finding
	for _, f := range scanner.Findings {
		findings = append(findings, Finding{f.Secret, scanner.Mask(f.Path), f.Count})
	}
	return findings, err
}
