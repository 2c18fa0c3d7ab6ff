BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0001');
CREATE TABLE alias_moves (
	id INTEGER NOT NULL, 
	ensemble_id INTEGER NOT NULL, 
	alias VARCHAR(64) NOT NULL, 
	version INTEGER NOT NULL, 
	"rollback" BOOLEAN NOT NULL, 
	moved_at DATETIME NOT NULL, 
	CONSTRAINT pk_alias_moves PRIMARY KEY (id), 
	CONSTRAINT fk_alias_moves_ensemble_id FOREIGN KEY(ensemble_id) REFERENCES ensembles (id) ON DELETE CASCADE
);
INSERT INTO "alias_moves" VALUES(1,1,'live',1,0,'2027-01-02 18:13:46.815451');
INSERT INTO "alias_moves" VALUES(2,1,'live',2,0,'2027-01-02 18:13:46.850530');
CREATE TABLE aliases (
	ensemble_id INTEGER NOT NULL, 
	name VARCHAR(64) NOT NULL, 
	version_id INTEGER NOT NULL, 
	CONSTRAINT pk_aliases PRIMARY KEY (ensemble_id, name), 
	CONSTRAINT fk_aliases_ensemble_id FOREIGN KEY(ensemble_id) REFERENCES ensembles (id) ON DELETE CASCADE, 
	CONSTRAINT fk_aliases_version_id FOREIGN KEY(version_id) REFERENCES versions (id) ON DELETE CASCADE
);
INSERT INTO "aliases" VALUES(1,'live',2);
CREATE TABLE ensembles (
	id INTEGER NOT NULL, 
	name VARCHAR(64) NOT NULL, 
	last_version INTEGER NOT NULL, 
	CONSTRAINT pk_ensembles PRIMARY KEY (id), 
	CONSTRAINT uq_ensembles_name UNIQUE (name)
);
INSERT INTO "ensembles" VALUES(1,'colours',2);
CREATE TABLE members (
	id VARCHAR(16) NOT NULL, 
	description TEXT NOT NULL, 
	standalone BOOLEAN NOT NULL, 
	CONSTRAINT pk_members PRIMARY KEY (id)
);
INSERT INTO "members" VALUES('e7935ac26d107665','{"name":"g1.0","sha256":"008d63fa559f8ca8289937461c76e5e11d4bd362afcae5f0211b22ffb2102b03","labels":["red","green","blue"],"preprocessing":{"height":16,"width":16,"resampling":"bicubic","mean":[0.485,0.456,0.406],"std":[0.229,0.224,0.225],"reading":{"intensity_range":null,"accepts_8bit":true,"channels":null,"stack":null,"sample_kind":null}},"output":"logits","learned_from":null,"architecture":null,"seed":null,"details":null}',0);
INSERT INTO "members" VALUES('f8a2384c457c5fd2','{"name":"g2.0","sha256":"c3359eb75a453cddd0b28f8173a7f771c6dd4253d57adc819fbe5977a90997f6","labels":["red","green","blue"],"preprocessing":{"height":16,"width":16,"resampling":"bicubic","mean":[0.485,0.456,0.406],"std":[0.229,0.224,0.225],"reading":{"intensity_range":null,"accepts_8bit":true,"channels":null,"stack":null,"sample_kind":null}},"output":"logits","learned_from":null,"architecture":null,"seed":null,"details":null}',0);
CREATE TABLE memberships (
	version_id INTEGER NOT NULL, 
	member_id VARCHAR(16) NOT NULL, 
	CONSTRAINT pk_memberships PRIMARY KEY (version_id, member_id), 
	CONSTRAINT fk_memberships_version_id FOREIGN KEY(version_id) REFERENCES versions (id) ON DELETE CASCADE, 
	CONSTRAINT fk_memberships_member_id FOREIGN KEY(member_id) REFERENCES members (id)
);
INSERT INTO "memberships" VALUES(1,'e7935ac26d107665');
INSERT INTO "memberships" VALUES(1,'f8a2384c457c5fd2');
INSERT INTO "memberships" VALUES(2,'e7935ac26d107665');
CREATE TABLE placements (
	ensemble_id INTEGER NOT NULL, 
	file_hash VARCHAR(64) NOT NULL, 
	part VARCHAR(16) NOT NULL, 
	CONSTRAINT pk_placements PRIMARY KEY (ensemble_id, file_hash), 
	CONSTRAINT fk_placements_ensemble_id FOREIGN KEY(ensemble_id) REFERENCES ensembles (id) ON DELETE CASCADE
);
INSERT INTO "placements" VALUES(1,'aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa','check');
CREATE TABLE versions (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	ensemble_id INTEGER NOT NULL, 
	number INTEGER NOT NULL, 
	manifest TEXT NOT NULL, 
	probes VARCHAR(64), 
	CONSTRAINT uq_versions_ensemble_id UNIQUE (ensemble_id, number), 
	CONSTRAINT fk_versions_ensemble_id FOREIGN KEY(ensemble_id) REFERENCES ensembles (id) ON DELETE CASCADE
);
INSERT INTO "versions" VALUES(1,1,1,'{"format_version":1,"name":"colours","version":1,"created_at":"2027-01-02T18:13:46.526430Z","labels":["red","green","blue"],"members":[{"name":"g1.0","sha256":"008d63fa559f8ca8289937461c76e5e11d4bd362afcae5f0211b22ffb2102b03","labels":["red","green","blue"],"preprocessing":{"height":16,"width":16,"resampling":"bicubic","mean":[0.485,0.456,0.406],"std":[0.229,0.224,0.225],"reading":{"intensity_range":null,"accepts_8bit":true,"channels":null,"stack":null,"sample_kind":null}},"output":"logits","learned_from":null,"architecture":null,"seed":null,"details":null},{"name":"g2.0","sha256":"c3359eb75a453cddd0b28f8173a7f771c6dd4253d57adc819fbe5977a90997f6","labels":["red","green","blue"],"preprocessing":{"height":16,"width":16,"resampling":"bicubic","mean":[0.485,0.456,0.406],"std":[0.229,0.224,0.225],"reading":{"intensity_range":null,"accepts_8bit":true,"channels":null,"stack":null,"sample_kind":null}},"output":"logits","learned_from":null,"architecture":null,"seed":null,"details":null}],"fusion":{"rule":"mean","ranking":[1,0],"weights":[0.48720348142742503,0.512796518572575],"ridge":{"penalty":2.0,"coefficients":[0.038876,-0.012384,-0.026492,-0.027859,0.052092,-0.024233,-0.008989,-0.005798,0.014787,0.058063,-0.035796,-0.022267,-0.055688,0.090623,-0.034935,-0.000347,-0.020916,0.021263]}},"metrics":{"check":{"images":9,"accuracy":1.0,"accuracy_interval":[0.700854948272956,1.0],"log_loss":0.1401022232225438,"members":[{"member":"g1.0","accuracy":1.0,"log_loss":0.20474227976914158},{"member":"g2.0","accuracy":1.0,"log_loss":0.0879727985221061}]}},"training":{"recipe":"default","seed":0,"settings":{"members":2},"data_fingerprint":"0000000000000000000000000000000000000000000000000000000000000000","images":{"train":72,"tuning":9,"check":9},"device":"cpu","precision":"fp32","seconds":1.0}}','fc4e758bdeab6e54c4a22aba13e6eca45ff80a5ff66a3a40f22e41d1d28d33b5');
INSERT INTO "versions" VALUES(2,1,2,'{"format_version":1,"name":"colours","version":2,"created_at":"2027-01-02T18:13:46.844580Z","labels":["red","green","blue"],"members":[{"name":"g1.0","sha256":"008d63fa559f8ca8289937461c76e5e11d4bd362afcae5f0211b22ffb2102b03","labels":["red","green","blue"],"preprocessing":{"height":16,"width":16,"resampling":"bicubic","mean":[0.485,0.456,0.406],"std":[0.229,0.224,0.225],"reading":{"intensity_range":null,"accepts_8bit":true,"channels":null,"stack":null,"sample_kind":null}},"output":"logits","learned_from":null,"architecture":null,"seed":null,"details":null}],"fusion":{"rule":"mean","ranking":null,"weights":null,"ridge":null},"metrics":{},"training":null}',NULL);
CREATE INDEX ix_memberships_member_id ON memberships (member_id);
CREATE INDEX ix_alias_moves_ensemble_id ON alias_moves (ensemble_id);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('versions',2);
COMMIT;
