BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0003');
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
INSERT INTO "alias_moves" VALUES(1,1,'live',1,0,'2027-01-04 13:19:08.865243');
INSERT INTO "alias_moves" VALUES(2,1,'live',2,0,'2027-01-04 13:19:11.670265');
INSERT INTO "alias_moves" VALUES(3,2,'live',1,0,'2027-01-04 13:19:17.447727');
INSERT INTO "alias_moves" VALUES(4,2,'live',2,0,'2027-01-04 13:19:19.827649');
CREATE TABLE aliases (
	ensemble_id INTEGER NOT NULL, 
	name VARCHAR(64) NOT NULL, 
	version_id INTEGER NOT NULL, 
	CONSTRAINT pk_aliases PRIMARY KEY (ensemble_id, name), 
	CONSTRAINT fk_aliases_ensemble_id FOREIGN KEY(ensemble_id) REFERENCES ensembles (id) ON DELETE CASCADE, 
	CONSTRAINT fk_aliases_version_id FOREIGN KEY(version_id) REFERENCES versions (id) ON DELETE CASCADE
);
INSERT INTO "aliases" VALUES(1,'live',2);
INSERT INTO "aliases" VALUES(2,'live',4);
CREATE TABLE deleted_probes (
	digest VARCHAR(64) NOT NULL, 
	CONSTRAINT pk_deleted_probes PRIMARY KEY (digest)
);
CREATE TABLE ensembles (
	id INTEGER NOT NULL, 
	name VARCHAR(64) NOT NULL, 
	last_version INTEGER NOT NULL, 
	CONSTRAINT pk_ensembles PRIMARY KEY (id), 
	CONSTRAINT uq_ensembles_name UNIQUE (name)
);
INSERT INTO "ensembles" VALUES(1,'colours',2);
INSERT INTO "ensembles" VALUES(2,'votes',2);
CREATE TABLE identity (
	id VARCHAR(32) NOT NULL, 
	claim VARCHAR(32), 
	CONSTRAINT pk_identity PRIMARY KEY (id)
);
INSERT INTO "identity" VALUES('f1f0043e7ccc482aababce71d8a96ca0',NULL);
CREATE TABLE members (
	id VARCHAR(16) NOT NULL, 
	description TEXT NOT NULL, 
	standalone BOOLEAN NOT NULL, 
	CONSTRAINT pk_members PRIMARY KEY (id)
);
INSERT INTO "members" VALUES('0eb9ce322cc91bd8','{"name":"m0","sha256":"4f44e9ea28dfef8c1821f339a0195d18639393783c45b1751f052446211f718a","labels":["red","green","blue"],"preprocessing":{"height":16,"width":16,"resampling":"bicubic","mean":[0.485,0.456,0.406],"std":[0.229,0.224,0.225],"reading":{"intensity_range":null,"accepts_8bit":true,"channels":null,"stack":null,"sample_kind":null},"crop_share":null},"output":"logits","learned_from":null,"architecture":null,"seed":null,"details":null}',0);
INSERT INTO "members" VALUES('11b00a3672ac4aed','{"name":"m1","sha256":"768fd63b7496f00c13ed8a70a72d960a497c540ac1f45fe64059d4eed43c4b41","labels":["red","green","blue"],"preprocessing":{"height":16,"width":16,"resampling":"bicubic","mean":[0.485,0.456,0.406],"std":[0.229,0.224,0.225],"reading":{"intensity_range":null,"accepts_8bit":true,"channels":null,"stack":null,"sample_kind":null},"crop_share":null},"output":"logits","learned_from":null,"architecture":null,"seed":null,"details":null}',0);
CREATE TABLE memberships (
	version_id INTEGER NOT NULL, 
	member_id VARCHAR(16) NOT NULL, 
	CONSTRAINT pk_memberships PRIMARY KEY (version_id, member_id), 
	CONSTRAINT fk_memberships_version_id FOREIGN KEY(version_id) REFERENCES versions (id) ON DELETE CASCADE, 
	CONSTRAINT fk_memberships_member_id FOREIGN KEY(member_id) REFERENCES members (id)
);
INSERT INTO "memberships" VALUES(1,'0eb9ce322cc91bd8');
INSERT INTO "memberships" VALUES(1,'11b00a3672ac4aed');
INSERT INTO "memberships" VALUES(2,'0eb9ce322cc91bd8');
INSERT INTO "memberships" VALUES(2,'11b00a3672ac4aed');
INSERT INTO "memberships" VALUES(3,'0eb9ce322cc91bd8');
INSERT INTO "memberships" VALUES(3,'11b00a3672ac4aed');
INSERT INTO "memberships" VALUES(4,'0eb9ce322cc91bd8');
INSERT INTO "memberships" VALUES(4,'11b00a3672ac4aed');
CREATE TABLE placements (
	ensemble_id INTEGER NOT NULL, 
	file_hash VARCHAR(64) NOT NULL, 
	part VARCHAR(16) NOT NULL, 
	CONSTRAINT pk_placements PRIMARY KEY (ensemble_id, file_hash), 
	CONSTRAINT fk_placements_ensemble_id FOREIGN KEY(ensemble_id) REFERENCES ensembles (id) ON DELETE CASCADE
);
CREATE TABLE variants (
	version_id INTEGER NOT NULL, 
	precision VARCHAR(16) NOT NULL, 
	description TEXT NOT NULL, 
	CONSTRAINT pk_variants PRIMARY KEY (version_id, precision), 
	CONSTRAINT fk_variants_version_id FOREIGN KEY(version_id) REFERENCES versions (id) ON DELETE CASCADE
);
INSERT INTO "variants" VALUES(2,'int8','{"precision":"int8","method":"members: 2 int8 whole","drift":{"views":204,"mean_change":0.00009362151099250817,"agreement":1.0},"files":{"4f44e9ea28dfef8c1821f339a0195d18639393783c45b1751f052446211f718a":"6043ecb18ed9d51ab8e9ca5b83e32aa295d60d9fe0f7266339d369a0180aa96e","768fd63b7496f00c13ed8a70a72d960a497c540ac1f45fe64059d4eed43c4b41":"4adabb5dbc234db367a183bb027512a7efa606610f404c9f8b8097764a7e9895"},"probes":"91ba89914531f694bdc1b21ca93cc0229ca0de2a9f637046440584781ddfe120","checked_on":"10b5752b28b7a660"}');
INSERT INTO "variants" VALUES(1,'int8','{"precision":"int8","method":"members: 2 int8 whole","drift":{"views":204,"mean_change":0.00009362151099250817,"agreement":1.0},"files":{"4f44e9ea28dfef8c1821f339a0195d18639393783c45b1751f052446211f718a":"6043ecb18ed9d51ab8e9ca5b83e32aa295d60d9fe0f7266339d369a0180aa96e","768fd63b7496f00c13ed8a70a72d960a497c540ac1f45fe64059d4eed43c4b41":"4adabb5dbc234db367a183bb027512a7efa606610f404c9f8b8097764a7e9895"},"probes":"91ba89914531f694bdc1b21ca93cc0229ca0de2a9f637046440584781ddfe120","checked_on":null}');
INSERT INTO "variants" VALUES(3,'int8','{"precision":"int8","method":"members: 2 int8 whole","drift":{"views":204,"mean_change":0.00009362151099250817,"agreement":1.0},"files":{"4f44e9ea28dfef8c1821f339a0195d18639393783c45b1751f052446211f718a":"6043ecb18ed9d51ab8e9ca5b83e32aa295d60d9fe0f7266339d369a0180aa96e","768fd63b7496f00c13ed8a70a72d960a497c540ac1f45fe64059d4eed43c4b41":"4adabb5dbc234db367a183bb027512a7efa606610f404c9f8b8097764a7e9895"},"probes":"91ba89914531f694bdc1b21ca93cc0229ca0de2a9f637046440584781ddfe120","checked_on":null}');
INSERT INTO "variants" VALUES(4,'int8','{"precision":"int8","method":"members: 2 int8 whole","drift":{"views":204,"mean_change":0.00009362151099250817,"agreement":1.0},"files":{"4f44e9ea28dfef8c1821f339a0195d18639393783c45b1751f052446211f718a":"6043ecb18ed9d51ab8e9ca5b83e32aa295d60d9fe0f7266339d369a0180aa96e","768fd63b7496f00c13ed8a70a72d960a497c540ac1f45fe64059d4eed43c4b41":"4adabb5dbc234db367a183bb027512a7efa606610f404c9f8b8097764a7e9895"},"probes":"91ba89914531f694bdc1b21ca93cc0229ca0de2a9f637046440584781ddfe120","checked_on":null}');
CREATE TABLE versions (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	ensemble_id INTEGER NOT NULL, 
	number INTEGER NOT NULL, 
	manifest TEXT NOT NULL, 
	probes VARCHAR(64), 
	CONSTRAINT uq_versions_ensemble_id UNIQUE (ensemble_id, number), 
	CONSTRAINT fk_versions_ensemble_id FOREIGN KEY(ensemble_id) REFERENCES ensembles (id) ON DELETE CASCADE
);
INSERT INTO "versions" VALUES(1,1,1,'{"format_version":1,"name":"colours","version":1,"created_at":"2027-01-04T13:19:08.851000Z","labels":["red","green","blue"],"members":[{"name":"m0","sha256":"4f44e9ea28dfef8c1821f339a0195d18639393783c45b1751f052446211f718a","labels":["red","green","blue"],"preprocessing":{"height":16,"width":16,"resampling":"bicubic","mean":[0.485,0.456,0.406],"std":[0.229,0.224,0.225],"reading":{"intensity_range":null,"accepts_8bit":true,"channels":null,"stack":null,"sample_kind":null},"crop_share":null},"output":"logits","learned_from":null,"architecture":null,"seed":null,"details":null},{"name":"m1","sha256":"768fd63b7496f00c13ed8a70a72d960a497c540ac1f45fe64059d4eed43c4b41","labels":["red","green","blue"],"preprocessing":{"height":16,"width":16,"resampling":"bicubic","mean":[0.485,0.456,0.406],"std":[0.229,0.224,0.225],"reading":{"intensity_range":null,"accepts_8bit":true,"channels":null,"stack":null,"sample_kind":null},"crop_share":null},"output":"logits","learned_from":null,"architecture":null,"seed":null,"details":null}],"fusion":{"rule":"mean","ranking":null,"weights":null,"ridge":null},"mode":"full","stopping":null,"calibration":null,"metrics":{},"training":null}',NULL);
INSERT INTO "versions" VALUES(2,1,2,'{"format_version":1,"name":"colours","version":2,"created_at":"2027-01-04T13:19:11.255332Z","labels":["red","green","blue"],"members":[{"name":"m0","sha256":"4f44e9ea28dfef8c1821f339a0195d18639393783c45b1751f052446211f718a","labels":["red","green","blue"],"preprocessing":{"height":16,"width":16,"resampling":"bicubic","mean":[0.485,0.456,0.406],"std":[0.229,0.224,0.225],"reading":{"intensity_range":null,"accepts_8bit":true,"channels":null,"stack":null,"sample_kind":null},"crop_share":null},"output":"logits","learned_from":null,"architecture":null,"seed":null,"details":null},{"name":"m1","sha256":"768fd63b7496f00c13ed8a70a72d960a497c540ac1f45fe64059d4eed43c4b41","labels":["red","green","blue"],"preprocessing":{"height":16,"width":16,"resampling":"bicubic","mean":[0.485,0.456,0.406],"std":[0.229,0.224,0.225],"reading":{"intensity_range":null,"accepts_8bit":true,"channels":null,"stack":null,"sample_kind":null},"crop_share":null},"output":"logits","learned_from":null,"architecture":null,"seed":null,"details":null}],"fusion":{"rule":"mean","ranking":[1,0],"weights":[0.46922090625202806,0.530779093747972],"ridge":{"penalty":0.02,"coefficients":[-1.072806,0.233142,0.839665,0.430708,-0.620978,0.19027,0.638866,0.390799,-1.029666,1.081772,-0.235768,-0.846003,-0.441636,0.659183,-0.217548,-0.643368,-0.420452,1.06382]}},"mode":"full","stopping":{"order":[1,0],"leads":[0.6622516556291391],"confirmation":{"images":51,"agreement":1.0,"mean_voters":1.0980392156862746}},"calibration":{"rule":"mean","mode":"full","temperature":0.8187307530779819,"truths":[0.31137552867645557,0.31842754845629007,0.5394865739585833,0.7778116338875488,0.8008482837686516,0.8216031133694658,0.8946121471975191,0.905623473694873,0.9074425435934234,0.9142509049002006,0.9163126120252352,0.923126312410367,0.9303175322758693,0.9348628265152481,0.9349964601661205,0.9458269281438246,0.9492254035441824,0.9499490800687397,0.9506261825505279,0.9531473581226718,0.9577280300745541,0.9591348050536144,0.9597175601143665,0.9627797201946798,0.9673032967181404,0.9677338936840816,0.9685994598291535,0.9699809191024589,0.9739350505795502,0.9777616942073362,0.9843472668718888,0.9879447196707268,0.9888150101329539,0.9901251971136813,0.9905945741820317,0.9918050660280657,0.9928586994543448,0.9931510734274831,0.9939304589973308,0.9951385619939116,0.9969395386331444,0.9973988244381405,0.9977902627222576,0.9979244429751817,0.9983383104168327,0.9991275457125067,0.999169184760501,0.9992213791838395,0.9993055373886073,0.9995779493656961,0.9996675256552524]},"metrics":{"check":{"images":51,"accuracy":0.9607843137254902,"accuracy_interval":[0.8678369424018635,0.989178916744612],"log_loss":0.09952806214902042,"members":[{"member":"m0","accuracy":0.9607843137254902,"log_loss":0.14772314946506407},{"member":"m1","accuracy":0.9607843137254902,"log_loss":0.10435513690751613}]}},"training":null}','c0295e34738b9429819183a57d11c3b5905e1cc278f3ffb5761fc934cb7fd266');
INSERT INTO "versions" VALUES(3,2,1,'{"format_version":1,"name":"votes","version":1,"created_at":"2027-01-04T13:19:11.255332Z","labels":["red","green","blue"],"members":[{"name":"m0","sha256":"4f44e9ea28dfef8c1821f339a0195d18639393783c45b1751f052446211f718a","labels":["red","green","blue"],"preprocessing":{"height":16,"width":16,"resampling":"bicubic","mean":[0.485,0.456,0.406],"std":[0.229,0.224,0.225],"reading":{"intensity_range":null,"accepts_8bit":true,"channels":null,"stack":null,"sample_kind":null},"crop_share":null},"output":"logits","learned_from":null,"architecture":null,"seed":null,"details":null},{"name":"m1","sha256":"768fd63b7496f00c13ed8a70a72d960a497c540ac1f45fe64059d4eed43c4b41","labels":["red","green","blue"],"preprocessing":{"height":16,"width":16,"resampling":"bicubic","mean":[0.485,0.456,0.406],"std":[0.229,0.224,0.225],"reading":{"intensity_range":null,"accepts_8bit":true,"channels":null,"stack":null,"sample_kind":null},"crop_share":null},"output":"logits","learned_from":null,"architecture":null,"seed":null,"details":null}],"fusion":{"rule":"majority","ranking":[1,0],"weights":[0.46922090625202806,0.530779093747972],"ridge":{"penalty":0.02,"coefficients":[-1.072806,0.233142,0.839665,0.430708,-0.620978,0.19027,0.638866,0.390799,-1.029666,1.081772,-0.235768,-0.846003,-0.441636,0.659183,-0.217548,-0.643368,-0.420452,1.06382]}},"mode":"full","stopping":{"order":[1,0],"leads":[0.6622516556291391],"confirmation":{"images":51,"agreement":1.0,"mean_voters":1.0980392156862746}},"calibration":{"rule":"mean","mode":"full","temperature":0.8187307530779819,"truths":[0.31137552867645557,0.31842754845629007,0.5394865739585833,0.7778116338875488,0.8008482837686516,0.8216031133694658,0.8946121471975191,0.905623473694873,0.9074425435934234,0.9142509049002006,0.9163126120252352,0.923126312410367,0.9303175322758693,0.9348628265152481,0.9349964601661205,0.9458269281438246,0.9492254035441824,0.9499490800687397,0.9506261825505279,0.9531473581226718,0.9577280300745541,0.9591348050536144,0.9597175601143665,0.9627797201946798,0.9673032967181404,0.9677338936840816,0.9685994598291535,0.9699809191024589,0.9739350505795502,0.9777616942073362,0.9843472668718888,0.9879447196707268,0.9888150101329539,0.9901251971136813,0.9905945741820317,0.9918050660280657,0.9928586994543448,0.9931510734274831,0.9939304589973308,0.9951385619939116,0.9969395386331444,0.9973988244381405,0.9977902627222576,0.9979244429751817,0.9983383104168327,0.9991275457125067,0.999169184760501,0.9992213791838395,0.9993055373886073,0.9995779493656961,0.9996675256552524]},"metrics":{},"training":null}','c0295e34738b9429819183a57d11c3b5905e1cc278f3ffb5761fc934cb7fd266');
INSERT INTO "versions" VALUES(4,2,2,'{"format_version":1,"name":"votes","version":2,"created_at":"2027-01-04T13:19:19.769634Z","labels":["red","green","blue"],"members":[{"name":"m0","sha256":"4f44e9ea28dfef8c1821f339a0195d18639393783c45b1751f052446211f718a","labels":["red","green","blue"],"preprocessing":{"height":16,"width":16,"resampling":"bicubic","mean":[0.485,0.456,0.406],"std":[0.229,0.224,0.225],"reading":{"intensity_range":null,"accepts_8bit":true,"channels":null,"stack":null,"sample_kind":null},"crop_share":null},"output":"logits","learned_from":null,"architecture":null,"seed":null,"details":null},{"name":"m1","sha256":"768fd63b7496f00c13ed8a70a72d960a497c540ac1f45fe64059d4eed43c4b41","labels":["red","green","blue"],"preprocessing":{"height":16,"width":16,"resampling":"bicubic","mean":[0.485,0.456,0.406],"std":[0.229,0.224,0.225],"reading":{"intensity_range":null,"accepts_8bit":true,"channels":null,"stack":null,"sample_kind":null},"crop_share":null},"output":"logits","learned_from":null,"architecture":null,"seed":null,"details":null}],"fusion":{"rule":"majority","ranking":[1,0],"weights":[0.46922090625202806,0.530779093747972],"ridge":{"penalty":0.02,"coefficients":[-1.072806,0.233142,0.839665,0.430708,-0.620978,0.19027,0.638866,0.390799,-1.029666,1.081772,-0.235768,-0.846003,-0.441636,0.659183,-0.217548,-0.643368,-0.420452,1.06382]}},"mode":"full","stopping":{"order":[1,0],"leads":[0.6622516556291391],"confirmation":{"images":51,"agreement":1.0,"mean_voters":1.0980392156862746}},"calibration":{"rule":"majority","mode":"full","temperature":1.0,"truths":[0.0,0.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0,1.0]},"metrics":{"check":{"images":51,"accuracy":0.9607843137254902,"accuracy_interval":[0.8678369424018635,0.989178916744612],"log_loss":0.6320821823905224,"members":[{"member":"m0","accuracy":0.9607843137254902,"log_loss":0.14772314946506407},{"member":"m1","accuracy":0.9607843137254902,"log_loss":0.10435513690751613}]}},"training":null}','c0295e34738b9429819183a57d11c3b5905e1cc278f3ffb5761fc934cb7fd266');
CREATE INDEX ix_memberships_member_id ON memberships (member_id);
CREATE INDEX ix_alias_moves_ensemble_id ON alias_moves (ensemble_id);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('versions',4);
COMMIT;
