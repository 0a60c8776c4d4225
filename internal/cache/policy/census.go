package policy

import "math/bits"

// A census counts the known chunks, resident or remembered, by class and by age.
//
// Level k has a ring of cohorts, each the chunks last used within the same 2^k
// ticks. A cohort that falls off one level merges into the next, so an age is
// known to about an eighth, and a tick costs the same whatever the cache's size.
type census struct {
	now     int64
	cohorts [levels][ringLen]cohort
}

type cohort struct {
	byClass [classes]int32
	total   int32
}

const (
	ringLen = 16
	levels  = 21
	// An age is a cohort's place among all, youngest first. Chunks as old as ages are not counted.
	ages = (levels + 1) * ringLen / 2
)

func (c *census) age(stamp int64) int {
	level := bits.Len64(uint64(c.now-stamp) / ringLen)
	if c.now>>level-stamp>>level >= ringLen {
		level++
	}
	if level >= levels {
		return ages
	}
	return level*ringLen/2 + int(c.now>>level-stamp>>level)
}

func levelOf(age int) int { return max(age/(ringLen/2)-1, 0) }

func (c *census) cohort(age int) *cohort {
	level := levelOf(age)
	return &c.cohorts[level][(c.now>>level-int64(age-level*ringLen/2))&(ringLen-1)]
}

func (c *census) count(class uint8, age int, n int32) {
	if age < ages {
		cohort := c.cohort(age)
		cohort.byClass[class] += n
		cohort.total += n
	}
}

// tick advances the clock, and reports each cohort that has just spent some ticks at an age.
func (c *census) tick(waited func(age int, cohort *cohort, ticks float64)) {
	next := c.now + 1
	top := min(bits.TrailingZeros64(uint64(next)), levels-1)
	for age := range (top + 2) * ringLen / 2 {
		if cohort := c.cohort(age); cohort.total > 0 {
			waited(age, cohort, float64(int(1)<<levelOf(age)))
		}
	}
	for level := top; level >= 0; level-- {
		epoch := next>>level - ringLen
		oldest := &c.cohorts[level][epoch&(ringLen-1)]
		if level+1 < levels {
			into := &c.cohorts[level+1][epoch>>1&(ringLen-1)]
			for class, n := range &oldest.byClass {
				into.byClass[class] += n
			}
			into.total += oldest.total
		}
		*oldest = cohort{}
	}
	c.now = next
}

// horizon finds the age of the cohort in which the youngest n chunks end, and how many of them are in it.
func (c *census) horizon(n int) (age, within int) {
	for age := range ages {
		total := int(c.cohort(age).total)
		if total > n {
			return age, n
		}
		n -= total
	}
	return ages, 0
}
